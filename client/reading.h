// One Read stream, and the lanes that fetch from its snapshot.
#pragma once

#include <unistd.h>

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/control_stream.h"
#include "client/data_path.h"
#include "zerod/snapshot.h"

namespace zerod::client {

// A job's tensors, and where they are.
struct JobMap {
  absl::Status SetSpec(const v1::JobSpec& job_spec);
  // The coordinator's own shard is reached where the coordinator was.
  void SetPlacement(const v1::Placement& daemons, const Address& coordinator);

  v1::JobSpec spec;
  Layout layout;
  v1::Placement placement;
};

// Returns CANCELLED once `interrupted`, which may be null, says so.
absl::Status CheckInterrupt(const std::function<bool()>& interrupted);

// In a forked child, an object's threads are gone and its sockets are the parent's.
template <typename Impl>
bool LeakIfForked(std::unique_ptr<Impl>& impl) {
  if (getpid() == impl->pid) return false;
  [[maybe_unused]] const Impl* const leaked = impl.release();
  return true;
}

// One thread at a time may use it, but any may use stream().
class Reading {
 public:
  // `open` needs only its purpose. A member passes the `job` that it knows, and the coordinator's
  // own address.
  static absl::StatusOr<std::unique_ptr<Reading>> Open(ReaderOptions options, v1::OpenRead open,
                                                       std::shared_ptr<const JobMap> job = nullptr);

  // The wait lasts for as long as a save gets further.
  absl::StatusOr<v1::ReaderEvent> Await();

  // These may be called once Await has returned the Pinned event.
  // `Targets` are checked views, or parts.
  const JobMap& job() const { return *job_; }
  uint64_t step() const { return step_; }
  template <typename Targets>
  absl::Status Fetch(const std::string& slot, const Targets& targets) {
    header_.mutable_fetch()->set_slot(slot);
    absl::Status status = OpenLanes();
    if (status.ok()) status = data_->Fetch(header_, targets);
    if (status.ok() || absl::IsCancelled(status)) return status;
    CloseLanes();
    return stream_->CauseOf(status);
  }

  // Gives the daemons their memory back. Fetch opens them again.
  void CloseLanes() { data_.reset(); }

  ReadStream& stream() const { return *stream_; }
  void SetInterrupt(std::function<bool()> interrupted) {
    options_.interrupted = std::move(interrupted);
  }

 private:
  Reading() = default;
  absl::Status CheckWait() const;
  absl::Status OpenLanes();

  ReaderOptions options_;
  Address coordinator_;
  std::shared_ptr<const JobMap> job_;
  uint64_t step_ = 0;
  v1::Request header_;
  std::unique_ptr<ReadStream> stream_;
  std::unique_ptr<DataPath> data_;
};

}  // namespace zerod::client
