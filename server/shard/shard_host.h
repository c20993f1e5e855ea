// A daemon's shards. Each has a thread for the coordinator's commands, so that no job waits for
// another's update.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "common/security/tokens.h"
#include "server/shard/shard_worker.h"
#include "server/state/state_directory.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::server {

// Thread-safe.
class ShardHost {
 public:
  using Reply = Shard::Tell;

  // `state` may be null, and otherwise outlives it.
  explicit ShardHost(Resources resources, const StateDirectory* state = nullptr);
  // Waits for updates in progress.
  ~ShardHost();

  // Queues a command that names a job. Every shard answers through the latest `reply`.
  void Execute(v1::DaemonCommand command, const Reply& reply);
  // For when the coordinator is lost: drops those that are of no use to another, and returns how
  // many.
  size_t Orphan();
  // Whether Orphan would drop none.
  bool AreAllKept();
  // Of those that it has kept.
  void AddStamps(v1::Hello& hello);
  // The one that a coordinator has asked for.
  absl::StatusOr<v1::StoredJob> Record(const std::string& job_id, v1::RecordCopy::Kind kind);
  // As in ShardWorker. Returns the shard.
  absl::StatusOr<std::shared_ptr<Shard>> PinWithRecord(const v1::PinShardRequest& request,
                                                       const Caller& caller,
                                                       v1::PinShardReply& reply);
  bool IsEmpty();
  // As in a partial ClusterStatus, without the daemon's id.
  std::vector<v1::JobStatus> Describe();

  // Takes up the state directory's shards. A damaged one is set aside, and its job goes back to a
  // checkpoint. One that cannot be read is left alone, and its job waits. An error loses nothing.
  // `check` may end it, with CANCELLED.
  absl::Status Load(const std::function<absl::Status()>& check);
  // Saves there all that Orphan has kept. No command may come any more. It calls `check` whenever
  // it has got further, and waits for as long as a shard's last command runs.
  absl::Status Save(const std::function<absl::Status()>& check);

  // Null if there is none.
  std::shared_ptr<Shard> Find(const std::string& job_id);

 private:
  std::unique_ptr<ShardWorker> NewWorker();
  absl::Status TakeUp(const std::string& file, const std::function<absl::Status()>& check);

  const Resources resources_;
  const StateDirectory* const state_;
  absl::Mutex reply_mutex_;
  Reply reply_ ABSL_GUARDED_BY(reply_mutex_);
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::unique_ptr<ShardWorker>> workers_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<ShardWorker>> dropped_ ABSL_GUARDED_BY(mutex_);  // until they finish
  std::vector<uint64_t> unread_jobs_ ABSL_GUARDED_BY(mutex_);                  // as in Hello
};

}  // namespace zerod::server
