// A daemon's membership of the cluster.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "common/rpc/mailbox.h"
#include "server/shard/shard_host.h"
#include "server/tiers/memory_budget.h"

namespace zerod::server {

// When the coordinator is lost, its jobs are too: the link drops every shard, and joins again as
// soon as there is a coordinator.
class CoordinatorLink {
 public:
  CoordinatorLink(ShardHost& shards, MemoryBudget& budget) : shards_(shards), budget_(budget) {}
  ~CoordinatorLink() { Stop(); }

  // Joins through any of `addresses`, trying for `patience`. `check` may end the wait.
  absl::Status Start(const std::string& addresses, const v1::Hello& hello, absl::Duration patience,
                     const std::function<absl::Status()>& check);
  // From now on, losing the coordinator is no news.
  void BeginStop();
  // Leaves the cluster and drops every shard.
  void Stop();

  // Of the coordinator that it last joined. Empty before that.
  std::string coordinator_address();

 private:
  absl::Status Join(absl::Duration patience, const std::function<absl::Status()>& check);
  absl::Status Follow();
  void Run();

  ShardHost& shards_;
  MemoryBudget& budget_;
  std::string addresses_;
  v1::Hello hello_;
  absl::Notification stop_;
  absl::Mutex mutex_;
  std::shared_ptr<rpc::Mailbox> mailbox_ ABSL_GUARDED_BY(mutex_);
  std::string coordinator_address_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace zerod::server
