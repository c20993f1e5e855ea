#include "common/gpu/nccl_link.h"

#include "common/deadline.h"
#include "common/gpu/await.h"
#include "common/gpu/release.h"

namespace zerod::gpu {

absl::Status NcclLink::Issue(const Transfer& transfer, absl::Duration timeout,
                             const std::function<absl::Status()>& check) {
  const Event settled = [this] {
    const absl::StatusOr<bool> polled = communicator_->Poll();
    is_settled_ |= polled.value_or(false);
    return polled;
  };
  if (!transfer.id.empty()) {
    AbortInTurn();
    ZEROD_RETURN_IF_ERROR(stream_failure_);
    is_settled_ = false;
    ZEROD_ASSIGN_OR_RETURN(communicator_, nccl_.Connect(gpu_, transfer.id, rank_));
    ZEROD_RETURN_IF_ERROR(Await(settled, timeout, check));
  }
  if (!communicator_) return Refused("there is no communicator");
  is_settled_ = false;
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
  turn_ = std::move(turn);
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
    AbortInTurn();
    if (stream_failure_.ok()) stream_failure_ = Await(stream_);
  }
  turn_.reset();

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
  absl::StatusOr<Turn> turn = TakeTurn(gpu_, kTurnTimeout);
  // Without the turn, another thread may be inside NCCL.
  if (!turn.ok()) return Abandon(std::move(communicator_));
  turn_ = *std::move(turn);
  AbortInTurn();
  turn_.reset();
}

// An abort waits for the GPU, which may hang. So another thread makes it, unless NCCL still has a
// call of this one's in progress.
void NcclLink::AbortInTurn() {
  if (!communicator_ || !is_settled_) return communicator_.reset();
  struct InTurn {
    std::shared_ptr<void> turn;
    std::unique_ptr<Communicator> communicator;  // goes first
  };
  auto both = std::make_unique<InTurn>(InTurn{turn_, std::move(communicator_)});
  if (Release(std::move(both), abort_timeout_).ok()) return;
  stream_failure_ = Fail(absl::StatusCode::kDeadlineExceeded, "NCCL did not abort within ",
                         absl::FormatDuration(abort_timeout_));
}

}  // namespace zerod::gpu
