// A trainer's stream to the coordinator, and the heartbeats that keep its lease.
#pragma once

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

namespace zerod::client {

class Session {
 public:
  static absl::StatusOr<std::unique_ptr<Session>> Open(const Address& coordinator,
                                                       const v1::TrainerMessage& attach);

  void Send(const v1::TrainerMessage& message) { stream_->Send(rpc::Message(message)); }

  // The next message that is not a Pulse.
  absl::StatusOr<v1::CoordinatorMessage> Await(Deadline& deadline);

  // Why the stream ended, waiting up to `patience` for that; or that the coordinator has been
  // silent for a lease; or OK. Never CANCELLED.
  absl::Status Health(absl::Duration patience = absl::ZeroDuration());

  // Whom the coordinator last said this trainer waits for.
  std::string waiting_for();

 private:
  explicit Session(const Address& coordinator) : name_(coordinator.ToString()) {}

  bool OnMessage(const rpc::Message& bytes);
  void OnEnd(const absl::Status& status);

  const std::string name_;
  absl::Mutex mutex_;
  std::deque<v1::CoordinatorMessage> inbox_ ABSL_GUARDED_BY(mutex_);
  absl::Status end_ ABSL_GUARDED_BY(mutex_);
  absl::Duration lease_ ABSL_GUARDED_BY(mutex_) = absl::Seconds(kDefaultLeaseS);
  absl::Duration silent_ ABSL_GUARDED_BY(mutex_);
  std::string waiting_for_ ABSL_GUARDED_BY(mutex_);
  // Last, since their threads use the rest.
  std::unique_ptr<rpc::Stream> stream_;
  std::optional<Ticker> heartbeats_;
};

}  // namespace zerod::client
