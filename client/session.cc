#include "client/session.h"

#include "absl/strings/match.h"
#include "common/rpc/methods.h"

namespace zerod::client {

absl::StatusOr<std::unique_ptr<Session>> Session::Open(const Address& coordinator,
                                                       const v1::TrainerMessage& attach) {
  std::unique_ptr<Session> session(new Session(coordinator));
  Session* const self = session.get();
  ZEROD_ASSIGN_OR_RETURN(self->stream_, rpc::Dial(coordinator, rpc::kTrain));
  self->stream_->Start(
      {.on_message = [self](const rpc::Message& bytes) { return self->OnMessage(bytes); },
       .on_end = [self](const absl::Status& status) { self->OnEnd(status); }});
  self->Send(attach);
  v1::TrainerMessage heartbeat;
  heartbeat.mutable_heartbeat();
  self->Send(heartbeat);  // its answer tells the lease
  const absl::Duration period = absl::Seconds(kHeartbeatPeriodS);
  self->heartbeats_.emplace(period, [self, heartbeat, period] {
    self->Send(heartbeat);
    absl::MutexLock lock(&self->mutex_);
    self->silent_ += period;
  });
  return session;
}

bool Session::OnMessage(const rpc::Message& bytes) {
  constexpr size_t kMaxUnread = 16;  // the protocol never has more than two
  v1::CoordinatorMessage message;
  const bool parsed = bytes.Parse(message).ok();
  absl::MutexLock lock(&mutex_);
  silent_ = absl::ZeroDuration();
  if (!parsed || inbox_.size() == kMaxUnread) {
    end_.Update(Unavailable("the coordinator at ", name_, " broke the protocol"));
  } else if (message.has_pulse()) {
    lease_ = absl::Seconds(message.pulse().lease_s());
    waiting_for_ = message.pulse().waiting_for();
  } else {
    inbox_.push_back(std::move(message));
  }
  return end_.ok();
}

void Session::OnEnd(const absl::Status& status) {
  absl::MutexLock lock(&mutex_);
  switch (status.code()) {
    case absl::StatusCode::kAborted:
      return end_.Update(Annotate(status, "the coordinator dropped this trainer"));
    case absl::StatusCode::kAlreadyExists:
    case absl::StatusCode::kDataLoss:
    case absl::StatusCode::kDeadlineExceeded:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kResourceExhausted:
      return end_.Update(status);
    default:
      // The coordinator reports a lost daemon with the code that gRPC has for a lost coordinator.
      end_.Update(
          absl::IsUnavailable(status) && absl::StartsWith(status.message(), "daemon ")
              ? status
              : Unavailable("lost the coordinator at ", name_, " (", status.message(), ")"));
  }
}

absl::StatusOr<v1::CoordinatorMessage> Session::Await(Deadline& deadline) {
  const auto ready = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !inbox_.empty() || !end_.ok();
  };
  while (true) {
    {
      absl::MutexLock lock(&mutex_);
      if (mutex_.AwaitWithTimeout(absl::Condition(&ready), Deadline::kSlice)) {
        if (inbox_.empty()) return end_;
        v1::CoordinatorMessage message = std::move(inbox_.front());
        inbox_.pop_front();
        return message;
      }
    }
    ZEROD_RETURN_IF_ERROR(deadline.Continue());
  }
}

absl::Status Session::Health(absl::Duration patience) {
  absl::MutexLock lock(&mutex_);
  const auto ended = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !end_.ok(); };
  if (mutex_.AwaitWithTimeout(absl::Condition(&ended), patience) || silent_ < lease_) return end_;
  return Unavailable("the coordinator at ", name_, " has been silent for ",
                     absl::FormatDuration(silent_));
}

std::string Session::waiting_for() {
  absl::MutexLock lock(&mutex_);
  return waiting_for_;
}

}  // namespace zerod::client
