// One job's thread on one daemon: it queues the coordinator's commands for the job's ShardKeeper.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "server/shard/kept_record.h"
#include "server/shard/shard_keeper.h"

namespace zerod::server {

// Thread-safe.
class ShardWorker {
 public:
  // Where its shard is, or will be once its queue is done.
  struct Standing {
    v1::Stamp stamp;
    bool is_parked = false;
    bool is_as_loaded = false;
    bool is_saved = false;  // the state directory has it too
  };

  ShardWorker(const Resources& resources, const StateDirectory* state, Shard::Tell tell);
  ~ShardWorker();

  void Queue(v1::DaemonCommand command);
  // Its coordinator is lost. Until the next command it waits for no other daemon.
  void Orphan();
  void Drop(bool with_file = false);

  // These are for a worker that no command is sent to meanwhile.
  absl::StatusOr<v1::Stamp> Load(const std::string& file, std::function<absl::Status()> check);
  // Whether it has carried out all its commands. It starts no more work of its own.
  bool Quiesce();
  // Once Quiesce has returned true.
  absl::Status Save(const std::function<absl::Status()>& check);

  // Nothing unless the shard is of use to another coordinator: parked, unchanged since, or
  // journaled.
  std::optional<Standing> standing();
  std::shared_ptr<Shard> shard();

  void Keep(v1::RecordCopy copy);
  // As in KeptRecord.
  std::optional<v1::RecordSummary> RecordSummary();
  absl::StatusOr<v1::StoredJob> Record(v1::RecordCopy::Kind kind);
  // Pins the shard if it is in the state that its record describes, and gives the reply that
  // record.
  absl::Status PinWithRecord(const v1::PinShardRequest& request, v1::PinShardReply& reply);

  bool finished() const { return finished_; }

 private:
  void Overtake(v1::DaemonCommand command) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool HasWork() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return dropped_ || !queue_.empty(); }
  void Run();
  // Returns how long to pause before the next slice.
  absl::Duration Fill();
  void Tell(const v1::DaemonMessage& message);
  void Publish(std::shared_ptr<Shard> shard);
  absl::Status Check();

  const Shard::Tell tell_;
  absl::Mutex loss_mutex_;
  std::optional<v1::DaemonMessage> loss_ ABSL_GUARDED_BY(loss_mutex_);
  std::optional<ShardKeeper> keeper_;
  std::function<absl::Status()> outer_check_;
  std::chrono::duration<double> update_time_{};  // the thread's
  int failed_fills_ = 0;                         // the thread's; in a row
  absl::Mutex mutex_;
  std::deque<v1::DaemonCommand> queue_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Shard> shard_ ABSL_GUARDED_BY(mutex_);
  bool dropped_ ABSL_GUARDED_BY(mutex_) = false;
  bool drops_file_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_busy_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_journaled_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_unchanged_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_as_loaded_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_being_written_ ABSL_GUARDED_BY(mutex_) = false;
  KeptRecord record_ ABSL_GUARDED_BY(mutex_);
  bool is_orphan_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<v1::Stamp> parked_ ABSL_GUARDED_BY(mutex_);
  v1::Stamp last_queued_ ABSL_GUARDED_BY(mutex_);
  uint64_t attempt_ ABSL_GUARDED_BY(mutex_) = 0;  // of the last command that was begun
  // Its Pin may still be under way, so its Release is repeated in turn.
  uint64_t last_pinned_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<bool> finished_ = false;
  std::thread thread_;
};

}  // namespace zerod::server
