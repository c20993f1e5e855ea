// A daemon's membership of the cluster.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "common/rpc/mailbox.h"
#include "server/shard/shard_registry.h"
#include "server/tiers/gpus.h"
#include "server/tiers/memory_budget.h"

namespace zerod::server {

// When the coordinator is lost, the link drops every shard that the next one could not use,
// and joins again as soon as there is a coordinator.
class CoordinatorLink {
 public:
  struct Target {
    Address address;
    Credentials credentials;
    // These two are sent in Hello.
    uint64_t election = 0;
    bool is_elected = false;
  };
  using Check = std::function<absl::Status()>;
  // Looks for the coordinator, for about `patience`.
  using Find = std::function<absl::StatusOr<Target>(absl::Duration patience, const Check&)>;

  CoordinatorLink(ShardRegistry& shards, MemoryBudget& budget, const Gpus& gpus)
      : shards_(shards), budget_(budget), gpus_(gpus) {}
  ~CoordinatorLink() { Stop(); }

  // Joins the cluster within `patience`, unless `check` fails. `sought` names what `find` finds.
  absl::Status Start(Find find, std::string sought, const v1::Hello& hello, absl::Duration patience,
                     const Check& check);
  // Leaves a coordinator that won an earlier election, since it may be frozen or cut off.
  void OnElection(uint64_t election);
  // From now on the link neither logs the loss of the coordinator nor joins another.
  void BeginStop();
  // Has the coordinator park this daemon's jobs, which get `step_patience` to finish their steps,
  // and leaves. It waits while `is_patient` is true, and fails if a shard had to be dropped.
  absl::Status Depart(absl::Duration step_patience, const std::function<bool()>& is_patient);
  // Whether the coordinator has said, since the last call, that a job is still at its step.
  bool TakeAwaitsStep() { return awaits_step_.exchange(false); }
  // Leaves the cluster at once.
  void Stop();

  // Returns the address of the coordinator that it last joined, or an empty string.
  std::string coordinator_address();
  bool is_joined() const { return is_joined_; }

 private:
  absl::Status Join(absl::Duration patience, const Check& check);
  absl::Status Follow();
  void Run();

  ShardRegistry& shards_;
  MemoryBudget& budget_;
  const Gpus& gpus_;
  Find find_;
  std::string sought_;
  v1::Hello hello_;
  std::atomic<bool> is_draining_ = false;
  std::atomic<bool> awaits_step_ = false;
  std::atomic<bool> is_joined_ = false;
  absl::Notification stop_;
  absl::Notification ended_;
  size_t dropped_at_end_ = 0;  // Only the thread uses it, until that has ended.
  absl::Mutex mutex_;
  std::shared_ptr<rpc::Mailbox> mailbox_ ABSL_GUARDED_BY(mutex_);
  bool is_departing_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t latest_election_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t joined_election_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string coordinator_address_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace zerod::server
