#include "client/session.h"

#include <algorithm>

#include "common/gpu/await.h"

namespace zerod::client {

Session::Session(const TrainerOptions& options, Notices& notices, Context context)
    : options_(options),
      notices_(notices),
      context_(std::move(context)),
      transfers_(options, [this] {
        ZEROD_RETURN_IF_ERROR(CheckWait());
        if (options_.deterministic) stream_->NoteAwaitingTurn();
        return absl::OkStatus();
      }) {}

absl::StatusOr<v1::CoordinatorMessage> Session::Attach(const v1::TrainerMessage& attach) {
  notices_.is_cut_off = false;
  const StreamHooks hooks{[this](const v1::HeartbeatReply& reply) { notices_.Hear(reply); },
                          &notices_.is_cut_off};
  ZEROD_ASSIGN_OR_RETURN(
      stream_, TrainStream::OpenWithElected(
                   context_.coordinator, options_.address, options_.credentials, attach,
                   step_timeout(), [this] { return CheckInterrupt(options_.interrupted); }, hooks));
  return Await();
}

absl::Status Session::OpenLanes(const v1::Admitted& admitted) {
  member_id_ = admitted.member_id();
  context_.job->SetPlacement(admitted.placement(), context_.coordinator);
  const RouteOptions routes{
      options_.transport,
      options_.device,
      options_.cuda_ipc,
      [this] { return is_ending_ ? Unavailable("the trainer is leaving") : stream_->Health(); },
      std::max(admitted.trainers(), options_.min_trainers),
      options_.credentials};
  return Latch(transfers_.Open(*context_.job, routes, Header(), context_.fingerprints));
}

absl::Status Session::CloseLanes(absl::Duration patience) {
  return transfers_.Close(patience, context_.fingerprints);
}

absl::StatusOr<bool> Session::Leave(const v1::TrainerMessage& leave) {
  is_ending_ = true;
  transfers_.DropAll();
  // The job is to have the state, even from a trainer whose GPU hangs.
  if (transfers_.lanes() != nullptr) {
    CloseLanes(std::min(step_timeout(), gpu::kWorkTimeout)).IgnoreError();
  }
  ZEROD_RETURN_IF_ERROR(failure_);
  Send(leave);
  Deadline deadline(absl::Seconds(2));
  absl::StatusOr<v1::CoordinatorMessage> answer;
  do {
    answer = stream_->Await(deadline);
  } while (answer.ok() && !answer->has_left());
  End(Refused("the trainer has left its job")).IgnoreError();
  if (!answer.ok()) return answer.status();
  return answer->left().job_ended();
}

absl::Status Session::status() const {
  if (getpid() == pid_) return failure_;
  return Refused("a forked child cannot use its parent's trainer");
}

absl::Status Session::End(const absl::Status& why) {
  failure_.Update(why);
  is_ending_ = true;
  transfers_.DropAll();
  stream_.reset();
  notices_.is_cut_off = true;
  return why;
}

absl::Status Session::Supersede(const absl::Status& why) { return failure_ = End(why); }

void Session::GiveUp() {
  absl::Status why = stream_->Health(absl::Milliseconds(250));
  why.Update(Unavailable("it gave up its membership"));
  End(why).IgnoreError();
}

absl::Status Session::OutOfOrder() {
  return End(Unavailable("the coordinator answered out of turn"));
}

absl::Status Session::Latch(const absl::Status& outcome) {
  if (outcome.ok()) return outcome;
  transfers_.NoteOutcome(outcome);
  return absl::IsCancelled(outcome) ? outcome : End(stream_->CauseOf(outcome));
}

absl::Status Session::CheckWait() const {
  if (const Background* const background = Background::OfThisThread(); !background) {
    ZEROD_RETURN_IF_ERROR(CheckInterrupt(options_.interrupted));
  } else if (background->dropping()) {
    return absl::CancelledError("the transfer was dropped");
  }
  return stream_->Health();
}

void Session::Send(v1::TrainerMessage message) {
  *message.mutable_stamp() = context_.stamp;
  if (message.has_seal()) context_.last_seal = context_.stamp;
  stream_->Send(message);
}

absl::StatusOr<v1::CoordinatorMessage> Session::Await(bool wants_held) {
  constexpr absl::Duration kLongWait = absl::Seconds(30);
  // The coordinator times each phase, and names the culprit. This only backs it up. A Hold waits
  // for nobody but the coordinator itself.
  const absl::Duration backstop = wants_held ? step_timeout() : 5 * step_timeout() + kLongWait;
  absl::Duration waited;
  Deadline deadline(backstop, [&] {
    if ((waited += Deadline::kSlice) % kLongWait == absl::ZeroDuration() && options_.on_long_wait) {
      options_.on_long_wait(stream_->heartbeat_reply().waiting_for());
    }
    return CheckInterrupt(options_.interrupted);
  });
  absl::StatusOr<v1::CoordinatorMessage> message = stream_->Await(deadline);
  // A Hold that was cancelled has left its answer.
  while (!wants_held && message.ok() && message->has_held()) message = stream_->Await(deadline);
  if (message.ok()) context_.stamp = message->stamp();
  if (message.ok() || absl::IsCancelled(message.status())) return message;
  if (wants_held && absl::IsDeadlineExceeded(message.status()) && !notices_.is_cut_off) {
    return End(Fail(absl::StatusCode::kDeadlineExceeded, "no answer from daemon ",
                    context_.coordinator.ToString(), " within ", absl::FormatDuration(backstop)));
  }
  return End(message.status());
}

v1::Request Session::Header() const {
  v1::Request header;
  *header.mutable_stamp() = context_.stamp;
  header.set_member_id(member_id_);
  return header;
}

absl::Status Session::CheckViews(std::span<const ConstView> views, const std::string& slot) const {
  ZEROD_RETURN_IF_ERROR(client::CheckViews(layout(), views, slot));
  return CheckDevice(views);
}

absl::Status Session::CheckDevice(std::span<const ConstView> views) const {
  if (options_.device || !AnyIsOnDevice(views)) return absl::OkStatus();
  return Invalid("a view is on a device, but the trainer was given none");
}

}  // namespace zerod::client
