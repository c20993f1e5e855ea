// Decides when a frame may touch a shard. It is what makes steps atomic: a frame works only on the
// state of its own stamp, and the state changes only while no such frame is at work.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/shard/turns.h"
#include "zerod/v1/coordinator.pb.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::server {

// Any thread may call Enter, WouldWait, EndTurn, Expelled and Shut. One thread, the job's, calls
// the rest.
class Gate {
 public:
  struct Exit {
    void operator()(Gate* gate) const;
  };
  // Held while a frame is at work.
  using Pass = std::unique_ptr<Gate, Exit>;

  // An update has `tasks` parts. A frame that is ahead of the shard waits up to `patience`.
  Gate(v1::Stamp stamp, size_t tasks, absl::Duration patience)
      : patience_(patience), stamp_(std::move(stamp)), done_(tasks, true), ready_(tasks) {}

  // Waits until the update's parts up to `last_task` are done; for all of them unless it is a
  // fetch. A push uses up its sequence number. One that is in order waits for its turn at `chunks`,
  // and passes that on by EndTurn, while it has the pass.
  absl::StatusOr<Pass> Enter(const v1::Request& request, size_t last_task,
                             std::span<const uint32_t> chunks = {});
  // Whether Enter would wait now.
  bool WouldWait(const v1::Request& request, size_t last_task, std::span<const uint32_t> chunks);
  void EndTurn(const v1::Push& push, std::span<const uint32_t> chunks);

  // Whether it was a member and no longer is. Nothing stands for another daemon.
  bool Expelled(std::optional<uint64_t> member_id);

  // Refuses pushes for the rest of the attempt, and waits for those at work.
  void ClosePushes();

  // Moves to the next stamp once the old one's frames are done. The new one's frames wait until the
  // tasks that they need are finished.
  void Advance(const v1::Stamp& stamp, const v1::Roster& roster);
  void FinishTask(size_t task);
  void FinishAll();

  // The job is gone: fails every Enter.
  void Shut();

 private:
  struct Member {
    bool writer = false;
    uint64_t sequence = 0;
  };

  bool MayTry(const v1::Request& request, size_t last_task, std::span<const uint32_t> chunks) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsAhead(const v1::Stamp& stamp) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Check(const v1::Request& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool TakesTurns(const v1::Request& request) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Drain() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const absl::Duration patience_;
  absl::Mutex mutex_;
  v1::Stamp stamp_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, Member> members_ ABSL_GUARDED_BY(mutex_);
  uint64_t highest_member_ ABSL_GUARDED_BY(mutex_) = 0;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool pushes_closed_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_void_ ABSL_GUARDED_BY(mutex_) = false;
  Turns turns_ ABSL_GUARDED_BY(mutex_);
  bool shut_ ABSL_GUARDED_BY(mutex_) = false;
  int at_work_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<bool> done_ ABSL_GUARDED_BY(mutex_);
  size_t ready_ ABSL_GUARDED_BY(mutex_);  // every task below this is done
};

}  // namespace zerod::server
