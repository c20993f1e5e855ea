// A trainer's or a reader's stream to the coordinator, and the heartbeats that keep it alive.
#pragma once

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
#include "common/rpc/stream.h"
#include "common/ticker.h"
#include "zerod/v1/coordinator.pb.h"
#include "zerod/v1/reader.pb.h"

namespace zerod::client {

// They are called on the stream's thread.
struct StreamHooks {
  std::function<void(const v1::HeartbeatReply&)> on_heartbeat_reply =
      [](const v1::HeartbeatReply&) {};
  // It must outlive the stream, and is set when the stream ends.
  std::atomic<bool>* has_ended = nullptr;
};

// Thread-safe.
template <typename Outgoing, typename Incoming>
class ControlStream {
 public:
  static absl::StatusOr<std::unique_ptr<ControlStream>> Open(const Address& coordinator,
                                                             const Credentials& credentials,
                                                             const Outgoing& first,
                                                             const StreamHooks& hooks = {});
  // Opens a stream to `coordinator`. While that says nothing, it asks `addresses` whether another
  // has been elected, and then turns to that one. It waits as long as an election may take, unless
  // `timeout` is shorter. `check` may end the wait.
  static absl::StatusOr<std::unique_ptr<ControlStream>> OpenWithElected(
      Address& coordinator, const std::string& addresses, const Credentials& credentials,
      const Outgoing& first, absl::Duration timeout, const std::function<absl::Status()>& check,
      const StreamHooks& hooks = {});

  void Send(const Outgoing& message) { stream_->Send(rpc::Message(message)); }
  // The next message that is not a HeartbeatReply. Fails if the coordinator is silent for a lease.
  absl::StatusOr<Incoming> Await(Deadline& deadline);
  // Why the stream ended, waiting up to `patience` for that; or that the coordinator has been
  // silent for a lease; or OK. Never CANCELLED.
  absl::Status Health(absl::Duration patience = absl::ZeroDuration());
  // When a lane breaks, the coordinator soon tells the cause. Otherwise it is `error` itself.
  absl::Status CauseOf(const absl::Status& error);
  // Makes the next heartbeat say that a micro-batch is waiting for its turn.
  void NoteAwaitingTurn() { awaits_turn_ = true; }
  // Returns the latest reply to a heartbeat.
  v1::HeartbeatReply heartbeat_reply();

 private:
  ControlStream(const Address& coordinator, StreamHooks hooks)
      : name_(coordinator.ToString()), hooks_(std::move(hooks)) {
    heartbeat_reply_.set_lease_s(kDefaultLeaseS);
  }
  // Whether anything has come, or the stream has ended, waiting up to `patience` for that.
  bool HasAnswered(absl::Duration patience);
  bool OnMessage(const rpc::Message& bytes);
  void OnEnd(const absl::Status& status);
  absl::Status Silence() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const std::string name_;
  const StreamHooks hooks_;
  std::atomic<bool> awaits_turn_ = false;
  absl::Mutex mutex_;
  std::deque<Incoming> inbox_ ABSL_GUARDED_BY(mutex_);
  absl::Status end_ ABSL_GUARDED_BY(mutex_);
  bool has_heard_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Duration silent_ ABSL_GUARDED_BY(mutex_);
  // Before its first message, the coordinator may be silent this long, even beyond a lease.
  absl::Duration allowed_silence_ ABSL_GUARDED_BY(mutex_);
  v1::HeartbeatReply heartbeat_reply_ ABSL_GUARDED_BY(mutex_);
  // These come last, since their threads use the rest.
  std::unique_ptr<rpc::Stream> stream_;
  std::optional<Ticker> heartbeats_;
};

using TrainStream = ControlStream<v1::TrainerMessage, v1::CoordinatorMessage>;
using ReadStream = ControlStream<v1::ReaderMessage, v1::ReaderEvent>;

// For a daemon that is just starting.
inline constexpr absl::Duration kConnectPatience = absl::Seconds(3);

}  // namespace zerod::client
