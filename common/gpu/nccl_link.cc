#include "common/gpu/nccl_link.h"

#include "common/deadline.h"
#include "common/gpu/await.h"

namespace zerod::gpu {

absl::Status NcclLink::Issue(const Transfer& transfer, absl::Duration timeout,
                             const std::function<absl::Status()>& check) {
  const Event settled = [this] { return communicator_->Poll(); };
  if (!transfer.id.empty()) {
    communicator_.reset();
    ZEROD_ASSIGN_OR_RETURN(communicator_, nccl_.Connect(gpu_, transfer.id, rank_));
    ZEROD_RETURN_IF_ERROR(Await(settled, timeout, check));
  }
  if (!communicator_) return Refused("there is no communicator");
  ZEROD_RETURN_IF_ERROR(transfer.sends ? communicator_->Send(transfer.values, stream_)
                                       : communicator_->Receive(transfer.values, stream_));
  ZEROD_RETURN_IF_ERROR(Await(settled, timeout, check));
  ZEROD_ASSIGN_OR_RETURN(const Event ended, stream_.Record());
  ZEROD_RETURN_IF_ERROR(Await(ended, timeout, [&] {
    ZEROD_RETURN_IF_ERROR(settled().status());
    return check();
  }));
  // An operation that fails may leave its stream as if it had succeeded.
  return settled().status();
}

absl::StatusOr<NcclLink::Outcome> NcclLink::Run(Turn turn, const Transfer& transfer,
                                                const Peer& peer) {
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
    communicator_.reset();
    stream_failure_ = Await(stream_);
  }
  turn.reset();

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
  const absl::StatusOr<Turn> turn = TakeTurn(gpu_, kTurnTimeout);
  // Without the turn, another thread may be inside NCCL.
  turn.ok() ? communicator_.reset() : void(communicator_.release());
}

}  // namespace zerod::gpu
