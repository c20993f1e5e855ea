// A daemon's shards, by job. Each has its own CommandQueue, so no job waits for another's update.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "common/security/tokens.h"
#include "server/shard/command_queue.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::server {

// Thread-safe.
class ShardRegistry {
 public:
  // Destruction waits for updates in progress.
  explicit ShardRegistry(Resources resources) : resources_(std::move(resources)) {}

  // Queues a command that names a job. Every shard answers through the latest `reply`.
  void Execute(v1::DaemonCommand command, const Shard::Tell& reply);
  // Call this when the coordinator is lost. It drops the shards that another coordinator could not
  // go on with, and returns their number.
  size_t OnCoordinatorLost();
  // Whether OnCoordinatorLost would drop no shard.
  bool AreAllRecoverable();
  // Adds the stamps and the record summaries of the shards that OnCoordinatorLost has kept.
  void AddStamps(v1::Hello& hello);
  // Returns this daemon's copy of a job's record, for a coordinator that has asked for it.
  absl::StatusOr<v1::StoredJob> Record(const std::string& job_id, v1::RecordCopy::Kind kind);
  // Calls CommandQueue::PinWithRecord for the job that the request names, and returns its shard.
  absl::StatusOr<std::shared_ptr<Shard>> PinWithRecord(const v1::PinShardRequest& request,
                                                       const Caller& caller,
                                                       v1::PinShardReply& reply);
  bool IsEmpty();
  // Describes the jobs as a partial ClusterStatus does, but without the daemon's id.
  std::vector<v1::JobStatus> Describe();

  // Loads the state directory's shards. A damaged one is set aside, and its job goes back to a
  // checkpoint. One that cannot be read is left alone, and its job waits. An error loses nothing.
  // `check` may end the call, with CANCELLED.
  absl::Status Load(const std::function<absl::Status()>& check);
  // Saves the shards that OnCoordinatorLost has kept. No command may come any more. It calls
  // `check` whenever it has made progress, and waits for as long as a shard's last command runs.
  absl::Status Save(const std::function<absl::Status()>& check);

  // Returns null if the daemon has no shard of the job.
  std::shared_ptr<Shard> Find(const std::string& job_id);

 private:
  std::unique_ptr<CommandQueue> NewQueue();
  absl::Status LoadFile(const std::string& file, const std::function<absl::Status()>& check);

  const Resources resources_;
  absl::Mutex reply_mutex_;
  Shard::Tell reply_ ABSL_GUARDED_BY(reply_mutex_);
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::unique_ptr<CommandQueue>> queues_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<CommandQueue>> dropped_ ABSL_GUARDED_BY(mutex_);  // until they finish
  std::vector<uint64_t> unread_jobs_ ABSL_GUARDED_BY(mutex_);                   // as in Hello
};

}  // namespace zerod::server
