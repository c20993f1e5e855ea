#include "common/gpu/nccl_link.h"

#include "common/deadline.h"
#include "common/gpu/await.h"
#include "common/gpu/release.h"

namespace zerod::gpu {

absl::Status NcclLink::Issue(const Transfer& transfer, absl::Duration timeout,
                             const std::function<absl::Status()>& check) {
  const Event is_ready = [this] {
    const absl::StatusOr<bool> polled = communicator_->Poll();
    is_idle_ |= polled.value_or(false);
    return polled;
  };
  if (!transfer.id.empty()) {
    AbortLocked();
    ZEROD_RETURN_IF_ERROR(stream_failure_);
    is_idle_ = false;
    ZEROD_ASSIGN_OR_RETURN(communicator_, nccl_.Connect(gpu_, transfer.id, rank_));
    ZEROD_RETURN_IF_ERROR(Await(is_ready, timeout, check));
  }
  if (!communicator_) return Refused("there is no communicator");
  is_idle_ = false;
  ZEROD_RETURN_IF_ERROR(transfer.sends ? communicator_->Send(transfer.values, stream_)
                                       : communicator_->Receive(transfer.values, stream_));
  ZEROD_RETURN_IF_ERROR(Await(is_ready, timeout, check));
  ZEROD_ASSIGN_OR_RETURN(const Event ended, stream_.Record());
  ZEROD_RETURN_IF_ERROR(Await(ended, timeout, [&] {
    ZEROD_RETURN_IF_ERROR(is_ready().status());
    return check();
  }));
  // An operation that fails may leave its stream as if it had succeeded.
  return is_ready().status();
}

absl::StatusOr<NcclLink::Outcome> NcclLink::Run(NcclLock lock, const Transfer& transfer,
                                                const Peer& peer) {
  lock_ = std::move(lock);
  const absl::Duration timeout = transfer.id.empty() ? kTransferTimeout : kConnectTimeout;
  absl::StatusOr<std::optional<absl::Status>> theirs = std::nullopt;
  const auto listen = [&](absl::Duration patience) {
    if (theirs.ok() && !*theirs) theirs = peer.hear(patience);
    return theirs.ok() ? theirs->value_or(absl::OkStatus()) : theirs.status();
  };
  absl::Status own = Issue(transfer, timeout, [&] { return listen(absl::ZeroDuration()); });
  if (absl::IsDeadlineExceeded(own)) {
    own = Unavailable("an NCCL transfer did not end within ", absl::FormatDuration(timeout));
  }
  if (!own.ok()) {
    AbortLocked();
    if (stream_failure_.ok()) stream_failure_ = Await(stream_);
  }
  lock_.reset();

  absl::Status lane = theirs.ok() ? peer.tell(own) : theirs.status();
  for (Deadline deadline(3 * timeout); lane.ok() && !*theirs;) {
    listen(Deadline::kSlice).IgnoreError();
    lane = !theirs.ok() ? theirs.status() : *theirs ? absl::OkStatus() : deadline.Continue();
  }
  if (lane.ok()) own.Update(**theirs);
  if (!lane.ok() || !own.ok()) Abort();
  if (!lane.ok()) return lane;
  return Outcome{own};
}

void NcclLink::Abort() {
  if (!communicator_) return;
  absl::StatusOr<NcclLock> lock = LockNccl(gpu_, kNcclLockTimeout);
  // Without the lock, another thread may be inside NCCL.
  if (!lock.ok()) return Abandon(std::move(communicator_));
  lock_ = *std::move(lock);
  AbortLocked();
  lock_.reset();
}

// An abort waits for the GPU, which may hang. So it runs on another thread, unless NCCL still has a
// call of this thread in progress.
void NcclLink::AbortLocked() {
  if (!communicator_ || !is_idle_) return communicator_.reset();
  struct Locked {
    std::shared_ptr<void> lock;
    std::unique_ptr<Communicator> communicator;  // It is destroyed before the lock.
  };
  auto both = std::make_unique<Locked>(Locked{lock_, std::move(communicator_)});
  if (Release(std::move(both), abort_timeout_).ok()) return;
  stream_failure_ = Fail(absl::StatusCode::kDeadlineExceeded, "NCCL did not abort within ",
                         absl::FormatDuration(abort_timeout_));
}

}  // namespace zerod::gpu
