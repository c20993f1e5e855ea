#include "client/transfers.h"

#include "absl/time/clock.h"
#include "client/reading.h"
#include "common/gpu/await.h"
#include "common/gpu/release.h"

namespace zerod::client {
namespace {

// An interrupt is not heeded at first, so that it costs the lanes' memory only if the device is
// stuck or very busy.
Transfers::Task LateInterrupt(const TrainerOptions& options) {
  return [&options, from = absl::Now() + absl::Seconds(1)] {
    return absl::Now() < from ? absl::OkStatus() : CheckInterrupt(options.interrupted);
  };
}

}  // namespace

absl::Status Transfers::Release(std::unique_ptr<DataPath> lanes, absl::Duration patience) {
  if (!options_.device) return absl::OkStatus();
  absl::Status status =
      device_hangs_ ? absl::DeadlineExceededError("the GPU hangs") : AwaitDevice(patience);
  if (lanes) lanes->Close();
  if (absl::IsDeadlineExceeded(status) || absl::IsCancelled(status)) {
    gpu::Abandon(std::move(lanes));
  } else {
    // A device that is broken holds nothing up. Other streams than the caller's still may.
    status = gpu::Release(std::move(lanes), patience, LateInterrupt(options_));
  }
  if (!status.ok()) gpu::Abandon(options_.device);  // or a late release might destroy it
  device_hangs_ |= absl::IsDeadlineExceeded(status);
  return status;
}

absl::Status Transfers::AwaitDevice(absl::Duration patience) {
  ZEROD_ASSIGN_OR_RETURN(Device::Event mark, options_.device->Mark());
  const uint64_t ticket = fetcher_.Start([this, patience, mark = std::move(mark)] {
    return gpu::Await(mark, patience, [this] {
      return fetcher_.dropping() ? absl::CancelledError("interrupted") : absl::OkStatus();
    });
  });
  absl::Status status = fetcher_.Await(ticket, LateInterrupt(options_));
  fetcher_.Drop(ticket);
  return status;
}

absl::Status Transfers::Push(std::span<const ConstView> views, Task task) {
  ZEROD_RETURN_IF_ERROR(AwaitPushes(0).status());
  return Run(pusher_, views, std::move(task));
}

absl::Status Transfers::StartPush(std::span<const ConstView> views, Task task) {
  ZEROD_ASSIGN_OR_RETURN(task, WhenReady(views, std::move(task)));
  pusher_.Start([this, task = std::move(task)] {
    if (push_failure_.ok()) push_failure_ = task();
    return push_failure_;
  });
  return absl::OkStatus();
}

absl::Status Transfers::AfterPushes(Task task) {
  ZEROD_ASSIGN_OR_RETURN(const size_t unfinished, AwaitPushes(SIZE_MAX));
  return unfinished == 0 ? task() : StartPush({}, std::move(task));
}

absl::Status Transfers::Fetch(std::span<const ConstView> views, Task task) {
  ZEROD_RETURN_IF_ERROR(fetcher_.AwaitIdle(check_));
  return Run(fetcher_, views, std::move(task));
}

absl::StatusOr<uint64_t> Transfers::StartFetch(std::span<const ConstView> views, Task task) {
  ZEROD_ASSIGN_OR_RETURN(task, WhenReady(views, std::move(task)));
  return fetcher_.Start(std::move(task));
}

absl::Status Transfers::Hash(std::span<const ConstView> views, Task task) {
  return Run(hasher_, views, std::move(task));
}

void Transfers::DropAll() {
  fetcher_.DropAll();
  pusher_.DropAll();
}

absl::StatusOr<Transfers::Task> Transfers::WhenReady(std::span<const ConstView> views, Task task) {
  if (!AnyIsOnDevice(views)) return task;
  absl::StatusOr<Device::Event> ready = options_.device->Mark();
  if (absl::IsCancelled(ready.status())) return ready.status();
  if (!ready.ok()) return DeviceFailed(ready.status());
  return [this, ready = *std::move(ready), task = std::move(task)] {
    absl::Status checked;
    absl::Status status = gpu::Await(ready, absl::Seconds(options_.step_timeout_s),
                                     [&] { return checked = check_(); });
    if (status.ok()) return task();
    if (!checked.ok()) return status;
    return absl::IsDeadlineExceeded(status) ? AsHang(status) : DeviceFailed(status);
  };
}

absl::Status Transfers::Run(Background& background, std::span<const ConstView> views, Task task) {
  if (!AnyIsOnDevice(views)) return task();
  // A Device may be Python code, which on the caller's thread a signal could stop half way.
  ZEROD_ASSIGN_OR_RETURN(task, WhenReady(views, std::move(task)));
  const uint64_t ticket = background.Start(std::move(task));
  absl::Status status = background.Await(ticket, check_);
  background.Drop(ticket);
  return status;
}

}  // namespace zerod::client
