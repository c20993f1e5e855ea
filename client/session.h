// A trainer's or a reader's stream to the coordinator, and the heartbeats that keep it alive.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/address.h"
#include "common/deadline.h"
#include "common/protocol.h"
#include "common/rpc/locate.h"
#include "common/rpc/stream.h"
#include "common/ticker.h"
#include "zerod/v1/coordinator.pb.h"
#include "zerod/v1/reader.pb.h"

namespace zerod::client {

// They are called on the stream's thread.
struct SessionHooks {
  std::function<void(const v1::HeartbeatReply&)> on_heartbeat_reply =
      [](const v1::HeartbeatReply&) {};
  // It must outlive the session, and is set when the stream ends.
  std::atomic<bool>* has_ended = nullptr;
};

// Thread-safe.
template <typename Outgoing, typename Incoming>
class Session {
 public:
  static absl::StatusOr<std::unique_ptr<Session>> Open(const Address& coordinator,
                                                       const Credentials& credentials,
                                                       const Outgoing& first,
                                                       const SessionHooks& hooks = {});

  void Send(const Outgoing& message) { stream_->Send(rpc::Message(message)); }
  // The next message that is not a HeartbeatReply. Fails if the coordinator is silent for a lease.
  absl::StatusOr<Incoming> Await(Deadline& deadline);
  // Why the stream ended, waiting up to `patience` for that; or that the coordinator has been
  // silent for a lease; or OK. Never CANCELLED.
  absl::Status Health(absl::Duration patience = absl::ZeroDuration());
  // Whether anything has come, or the stream has ended, waiting up to `patience` for that.
  bool HasAnswered(absl::Duration patience);
  // Before its first word, the coordinator may be silent this long, if that is more than a lease.
  void AllowSilence(absl::Duration time);
  // When a lane breaks, the coordinator soon tells the cause. Otherwise it is `error` itself.
  absl::Status CauseOf(const absl::Status& error);
  // For the next heartbeat.
  void NoteAwaitingTurn() { awaits_turn_ = true; }
  // The last one.
  v1::HeartbeatReply heartbeat_reply();

 private:
  Session(const Address& coordinator, SessionHooks hooks)
      : name_(coordinator.ToString()), hooks_(std::move(hooks)) {
    heartbeat_reply_.set_lease_s(kDefaultLeaseS);
  }
  bool OnMessage(const rpc::Message& bytes);
  void OnEnd(const absl::Status& status);
  absl::Status Silence() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const std::string name_;
  const SessionHooks hooks_;
  std::atomic<bool> awaits_turn_ = false;
  absl::Mutex mutex_;
  std::deque<Incoming> inbox_ ABSL_GUARDED_BY(mutex_);
  absl::Status end_ ABSL_GUARDED_BY(mutex_);
  bool has_heard_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Duration silent_ ABSL_GUARDED_BY(mutex_);
  absl::Duration allowed_silence_ ABSL_GUARDED_BY(mutex_);
  v1::HeartbeatReply heartbeat_reply_ ABSL_GUARDED_BY(mutex_);
  // Last, since their threads use the rest.
  std::unique_ptr<rpc::Stream> stream_;
  std::optional<Ticker> heartbeats_;
};

using TrainSession = Session<v1::TrainerMessage, v1::CoordinatorMessage>;
using ReadSession = Session<v1::ReaderMessage, v1::ReaderEvent>;

// Opens a session with `coordinator`. While that says nothing, it asks `addresses` whether another
// has been elected, and then turns to that one. It waits as long as an election may take, unless
// `timeout` is shorter. `check` may end the wait.
template <typename Outgoing, typename Incoming>
absl::StatusOr<std::unique_ptr<Session<Outgoing, Incoming>>> OpenWithElected(
    Address& coordinator, const std::string& addresses, const Credentials& credentials,
    const Outgoing& first, absl::Duration timeout, const std::function<absl::Status()>& check,
    const SessionHooks& hooks = {}) {
  constexpr absl::Duration kPatience = absl::Milliseconds(250);
  while (true) {
    ZEROD_ASSIGN_OR_RETURN(
        auto session, (Session<Outgoing, Incoming>::Open(coordinator, credentials, first, hooks)));
    const auto end_wait = [&] {
      if (session->HasAnswered(absl::ZeroDuration())) return Unavailable("it has answered");
      return session->Health().ok() ? check() : session->Health();
    };
    for (const std::string called = coordinator.ToString(); coordinator.ToString() == called;) {
      if (session->HasAnswered(kPatience) || !session->Health().ok()) return session;
      absl::Duration election;
      const auto found =
          rpc::LocateCoordinator(addresses, absl::ZeroDuration(), end_wait, credentials, &election);
      session->AllowSilence(std::min(election, timeout));
      if (absl::IsCancelled(found.status())) return found.status();
      if (found.ok() && !session->HasAnswered(absl::ZeroDuration())) coordinator = *found;
    }
    session.reset();
    if (hooks.has_ended != nullptr) *hooks.has_ended = false;
  }
}

// For a daemon that is just starting.
inline constexpr absl::Duration kConnectPatience = absl::Seconds(3);

}  // namespace zerod::client
