// A trainer's or a reader's stream to the coordinator, and the heartbeats that keep it alive.
#pragma once

#include <atomic>
#include <deque>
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

// Thread-safe.
template <typename Outgoing, typename Incoming>
class Session {
 public:
  // `has_ended`, if any, must outlive it, and is set when the stream ends.
  static absl::StatusOr<std::unique_ptr<Session>> Open(const Address& coordinator,
                                                       const Credentials& credentials,
                                                       const Outgoing& first,
                                                       std::atomic<bool>* has_ended = nullptr);

  void Send(const Outgoing& message) { stream_->Send(rpc::Message(message)); }
  // The next message that is not a Pulse. Fails if the coordinator is silent for a lease.
  absl::StatusOr<Incoming> Await(Deadline& deadline);
  // Why the stream ended, waiting up to `patience` for that; or that the coordinator has been
  // silent for a lease; or OK. Never CANCELLED.
  absl::Status Health(absl::Duration patience = absl::ZeroDuration());
  // When a lane breaks, the coordinator soon tells the cause. Otherwise it is `error` itself.
  absl::Status CauseOf(const absl::Status& error);
  // For the next heartbeat.
  void NoteAwaitingTurn() { awaits_turn_ = true; }
  // The last one.
  v1::Pulse pulse();

 private:
  explicit Session(const Address& coordinator) : name_(coordinator.ToString()) {
    pulse_.set_lease_s(kDefaultLeaseS);
  }
  bool OnMessage(const rpc::Message& bytes);
  void OnEnd(const absl::Status& status);
  absl::Status Silence() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const std::string name_;
  std::atomic<bool> awaits_turn_ = false;
  absl::Mutex mutex_;
  std::deque<Incoming> inbox_ ABSL_GUARDED_BY(mutex_);
  absl::Status end_ ABSL_GUARDED_BY(mutex_);
  absl::Duration silent_ ABSL_GUARDED_BY(mutex_);
  v1::Pulse pulse_ ABSL_GUARDED_BY(mutex_);
  // Last, since their threads use the rest.
  std::unique_ptr<rpc::Stream> stream_;
  std::optional<Ticker> heartbeats_;
};

using TrainSession = Session<v1::TrainerMessage, v1::CoordinatorMessage>;
using ReadSession = Session<v1::ReaderMessage, v1::ReaderEvent>;

// For a daemon that is just starting.
inline constexpr absl::Duration kConnectPatience = absl::Seconds(3);

}  // namespace zerod::client
