// A daemon's shards. Each has a thread for the coordinator's commands, so that no job waits for
// another's update.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "server/shard/shard.h"

namespace zerod::server {

// Thread-safe.
class ShardHost {
 public:
  using Reply = Shard::Tell;

  explicit ShardHost(Resources resources);
  // Waits for updates in progress.
  ~ShardHost();

  // Queues a command that names a job. A shard answers through the `reply` given at its creation.
  void Execute(v1::DaemonCommand command, const Reply& reply);
  void DropAll();

  // Null if there is none.
  std::shared_ptr<Shard> Find(const std::string& job_id);

 private:
  class Worker;

  const Resources resources_;
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::unique_ptr<Worker>> workers_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<Worker>> dropped_ ABSL_GUARDED_BY(mutex_);  // until they finish
};

}  // namespace zerod::server
