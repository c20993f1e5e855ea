#include "client/control_stream.h"

#include <algorithm>
#include <array>
#include <type_traits>

#include "absl/strings/match.h"
#include "common/rpc/locate.h"
#include "common/rpc/methods.h"

namespace zerod::client {
namespace {

// The coordinator reports these failures with codes that gRPC also has for a broken connection.
bool IsFromCoordinator(const absl::Status& status) {
  constexpr std::array kOpenings{"daemon ", "its teammate ", "a trainer of its team ",
                                 "the coordinator "};
  return std::ranges::any_of(
      kOpenings, [&](const char* opening) { return absl::StartsWith(status.message(), opening); });
}

template <typename Outgoing>
constexpr bool kTrains = std::is_same_v<Outgoing, v1::TrainerMessage>;

}  // namespace

template <typename Outgoing, typename Incoming>
auto ControlStream<Outgoing, Incoming>::Open(const Address& coordinator,
                                             const Credentials& credentials, const Outgoing& first,
                                             const StreamHooks& hooks)
    -> absl::StatusOr<std::unique_ptr<ControlStream>> {
  std::unique_ptr<ControlStream> stream(new ControlStream(coordinator, hooks));
  ControlStream* const self = stream.get();
  ZEROD_ASSIGN_OR_RETURN(
      self->stream_,
      rpc::Dial(coordinator, kTrains<Outgoing> ? rpc::kTrain : rpc::kRead, credentials));
  self->stream_->Start(
      {.on_message = [self](const rpc::Message& bytes) { return self->OnMessage(bytes); },
       .on_end =
           [self, has_ended = hooks.has_ended](const absl::Status& status) {
             self->OnEnd(status);
             if (has_ended != nullptr) *has_ended = true;
           }});
  self->Send(first);
  Outgoing heartbeat;
  heartbeat.mutable_heartbeat();
  self->Send(heartbeat);  // its answer tells the lease
  const absl::Duration period = absl::Seconds(kHeartbeatPeriodS);
  self->heartbeats_.emplace(period, [self, heartbeat, period]() mutable {
    if constexpr (kTrains<Outgoing>) {
      heartbeat.mutable_heartbeat()->set_awaits_turn(self->awaits_turn_.exchange(false));
    }
    self->Send(heartbeat);
    absl::MutexLock lock(&self->mutex_);
    self->silent_ += period;
  });
  return stream;
}

template <typename Outgoing, typename Incoming>
auto ControlStream<Outgoing, Incoming>::OpenWithElected(
    Address& coordinator, const std::string& addresses, const Credentials& credentials,
    const Outgoing& first, absl::Duration timeout, const std::function<absl::Status()>& check,
    const StreamHooks& hooks) -> absl::StatusOr<std::unique_ptr<ControlStream>> {
  constexpr absl::Duration kPatience = absl::Milliseconds(250);
  while (true) {
    ZEROD_ASSIGN_OR_RETURN(auto stream, Open(coordinator, credentials, first, hooks));
    const auto end_wait = [&] {
      if (stream->HasAnswered(absl::ZeroDuration())) return Unavailable("it has answered");
      return stream->Health().ok() ? check() : stream->Health();
    };
    for (const std::string called = coordinator.ToString(); coordinator.ToString() == called;) {
      if (stream->HasAnswered(kPatience) || !stream->Health().ok()) return stream;
      absl::Duration election;
      const auto found =
          rpc::LocateCoordinator(addresses, absl::ZeroDuration(), end_wait, credentials, &election);
      {
        absl::MutexLock lock(&stream->mutex_);
        stream->allowed_silence_ = std::max(stream->allowed_silence_, std::min(election, timeout));
      }
      if (absl::IsCancelled(found.status())) return found.status();
      if (found.ok() && !stream->HasAnswered(absl::ZeroDuration())) coordinator = *found;
    }
    stream.reset();
    if (hooks.has_ended != nullptr) *hooks.has_ended = false;
  }
}

template <typename Outgoing, typename Incoming>
bool ControlStream<Outgoing, Incoming>::OnMessage(const rpc::Message& bytes) {
  constexpr size_t kMaxUnread = 16;  // the protocol never has more than three
  Incoming message;
  const bool parsed = bytes.Parse(message).ok();
  absl::MutexLock lock(&mutex_);
  silent_ = absl::ZeroDuration();
  has_heard_ = true;
  if (!parsed || inbox_.size() == kMaxUnread) {
    end_.Update(Unavailable("the coordinator at ", name_, " broke the protocol"));
  } else if (message.has_heartbeat_reply()) {
    heartbeat_reply_ = message.heartbeat_reply();
    hooks_.on_heartbeat_reply(heartbeat_reply_);
  } else {
    inbox_.push_back(std::move(message));
  }
  return end_.ok();
}

template <typename Outgoing, typename Incoming>
void ControlStream<Outgoing, Incoming>::OnEnd(const absl::Status& status) {
  absl::MutexLock lock(&mutex_);
  if (status.ok() && !kTrains<Outgoing>)
    return end_.Update(absl::AbortedError("the snapshot has ended"));
  switch (status.code()) {
    case absl::StatusCode::kAborted:
      return end_.Update(
          kTrains<Outgoing> ? Annotate(status, "the coordinator dropped this trainer") : status);
    case absl::StatusCode::kAlreadyExists:
    case absl::StatusCode::kDataLoss:
    case absl::StatusCode::kDeadlineExceeded:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kNotFound:
    case absl::StatusCode::kPermissionDenied:
    case absl::StatusCode::kResourceExhausted:
    case absl::StatusCode::kUnauthenticated:
      return end_.Update(status);
    default:
      end_.Update(IsFromCoordinator(status) ? Unavailable(status.message())
                                            : Unavailable("lost the coordinator at ", name_, " (",
                                                          status.message(), ")"));
  }
}

template <typename Outgoing, typename Incoming>
absl::StatusOr<Incoming> ControlStream<Outgoing, Incoming>::Await(Deadline& deadline) {
  const auto ready = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !inbox_.empty() || !end_.ok();
  };
  while (true) {
    {
      absl::MutexLock lock(&mutex_);
      if (mutex_.AwaitWithTimeout(absl::Condition(&ready), Deadline::kSlice)) {
        if (inbox_.empty()) return end_;
        Incoming message = std::move(inbox_.front());
        inbox_.pop_front();
        return message;
      }
    }
    ZEROD_RETURN_IF_ERROR(deadline.Continue());
    absl::MutexLock lock(&mutex_);
    if (!ready()) ZEROD_RETURN_IF_ERROR(Silence());
  }
}

template <typename Outgoing, typename Incoming>
absl::Status ControlStream<Outgoing, Incoming>::Health(absl::Duration patience) {
  absl::MutexLock lock(&mutex_);
  const auto ended = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !end_.ok(); };
  return mutex_.AwaitWithTimeout(absl::Condition(&ended), patience) ? end_ : Silence();
}

template <typename Outgoing, typename Incoming>
bool ControlStream<Outgoing, Incoming>::HasAnswered(absl::Duration patience) {
  absl::MutexLock lock(&mutex_);
  const auto has = [this]()
                       ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return has_heard_ || !end_.ok(); };
  return mutex_.AwaitWithTimeout(absl::Condition(&has), patience);
}

template <typename Outgoing, typename Incoming>
absl::Status ControlStream<Outgoing, Incoming>::Silence() const {
  if (!has_heard_ && silent_ < allowed_silence_) return absl::OkStatus();
  if (silent_ < absl::Seconds(heartbeat_reply_.lease_s())) return absl::OkStatus();
  return Unavailable("the coordinator at ", name_, " has been silent for ",
                     absl::FormatDuration(silent_));
}

template <typename Outgoing, typename Incoming>
absl::Status ControlStream<Outgoing, Incoming>::CauseOf(const absl::Status& error) {
  constexpr absl::Duration kPatience = absl::Milliseconds(500);
  const bool may_know = absl::IsUnavailable(error) || absl::IsAborted(error) ||
                        absl::IsNotFound(error) || absl::IsDataLoss(error);
  const absl::Status cause = Health(may_know ? kPatience : absl::ZeroDuration());
  return cause.ok() ? error : cause;
}

template <typename Outgoing, typename Incoming>
v1::HeartbeatReply ControlStream<Outgoing, Incoming>::heartbeat_reply() {
  absl::MutexLock lock(&mutex_);
  return heartbeat_reply_;
}

template class ControlStream<v1::TrainerMessage, v1::CoordinatorMessage>;
template class ControlStream<v1::ReaderMessage, v1::ReaderEvent>;

}  // namespace zerod::client
