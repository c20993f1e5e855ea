// What a trainer has heard from the coordinator about the end of its session or of its team.
#pragma once

#include <atomic>
#include <string>

#include "absl/synchronization/mutex.h"
#include "zerod/v1/coordinator.pb.h"

namespace zerod::client {

// Thread-safe. It outlives the sessions, so that other threads can ask it during a rejoin.
class Notices {
 public:
  void Hear(const v1::HeartbeatReply& reply) {
    absl::MutexLock lock(&mutex_);
    if (reply.is_sent_away()) was_sent_away_ = is_sent_away_again_ = is_cut_off = true;
    if (team_loss_.empty()) team_loss_ = reply.team_loss();
    has_team_loss_ = !team_loss_.empty();
  }

  // Call it before each try to attach again, once the last session has ended.
  void BeginReturn() {
    absl::MutexLock lock(&mutex_);
    is_sent_away_again_ = false;
  }

  // Call it once that try has succeeded. The new session may have been sent away already. A team is
  // whole again only if it has come back together.
  void EndReturn(bool with_team) {
    absl::MutexLock lock(&mutex_);
    was_sent_away_ = is_sent_away_again_;
    if (with_team) team_loss_.clear();
  }

  bool was_sent_away() const { return was_sent_away_; }

  std::string team_loss() const {
    if (!has_team_loss_) return {};
    absl::MutexLock lock(&mutex_);
    return team_loss_;
  }

  // Whether the present session has ended. The session and its stream set it.
  std::atomic<bool> is_cut_off = false;

 private:
  mutable absl::Mutex mutex_;
  std::atomic<bool> was_sent_away_ = false;
  bool is_sent_away_again_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<bool> has_team_loss_ = false;  // spares the lock to those who poll
  std::string team_loss_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod::client
