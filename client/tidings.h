// What the coordinator's replies to heartbeats have told a trainer about the end of its membership
// or its team.
#pragma once

#include <string>

#include "absl/synchronization/mutex.h"
#include "zerod/v1/coordinator.pb.h"

namespace zerod::client {

// Thread-safe. It outlives the sessions, so it still answers while the trainer attaches again.
class Tidings {
 public:
  void Hear(const v1::HeartbeatReply& reply) {
    absl::MutexLock lock(&mutex_);
    is_sent_away_ |= reply.is_sent_away();
    is_sent_away_again_ |= reply.is_sent_away();
    if (team_loss_.empty()) team_loss_ = reply.team_loss();
  }

  // Before each try to attach again, once the last session has ended.
  void BeginReturn() {
    absl::MutexLock lock(&mutex_);
    is_sent_away_again_ = false;
  }

  // Once that try has succeeded. The new membership may have been sent away already. A team is
  // whole again only if it has come back together.
  void EndReturn(bool with_team) {
    absl::MutexLock lock(&mutex_);
    is_sent_away_ = is_sent_away_again_;
    if (with_team) team_loss_.clear();
  }

  bool is_sent_away() const {
    absl::MutexLock lock(&mutex_);
    return is_sent_away_;
  }

  std::string team_loss() const {
    absl::MutexLock lock(&mutex_);
    return team_loss_;
  }

 private:
  mutable absl::Mutex mutex_;
  bool is_sent_away_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_sent_away_again_ ABSL_GUARDED_BY(mutex_) = false;
  std::string team_loss_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod::client
