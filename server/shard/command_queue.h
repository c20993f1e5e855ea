// One job's queue of commands on one daemon, and the thread that feeds them to its CommandHandler.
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
#include "server/shard/command_handler.h"
#include "server/shard/kept_record.h"

namespace zerod::server {

// Thread-safe.
class CommandQueue {
 public:
  CommandQueue(const Resources& resources, Shard::Tell tell);
  ~CommandQueue();

  void Add(v1::DaemonCommand command);
  // Notes that the coordinator is lost. Until the next command, nothing waits for another daemon.
  void OnCoordinatorLost();
  void Drop(bool with_file = false);

  // No command may be queued during the next three.
  absl::StatusOr<v1::Stamp> Load(const std::string& file,
                                 const std::function<absl::Status()>& check);
  // Returns whether all commands have been carried out, and stops fetching new copies.
  bool Quiesce();
  // Call this only after Quiesce has returned true.
  absl::Status Save(const std::function<absl::Status()>& check);

  // Whether another coordinator could go on with the shard, once the queue is empty. That is so if
  // it is parked, has not changed since it was, or is journaled.
  bool IsRecoverable();
  bool IsParked();
  // Adds the shard's stamp and its record's summary, if the shard is recoverable.
  void AddStamp(v1::Hello& hello);
  std::shared_ptr<Shard> shard();

  // The queue has the daemon's copy of the job's record; see KeptRecord.
  void KeepRecord(v1::RecordCopy copy);
  absl::StatusOr<v1::StoredJob> Record(v1::RecordCopy::Kind kind);
  // Pins the shard if it is in the state that its record describes, and gives the reply that
  // record.
  absl::Status PinWithRecord(const v1::PinShardRequest& request, v1::PinShardReply& reply);

  bool finished() const { return finished_; }

 private:
  void ExecuteOutOfOrder(v1::DaemonCommand command) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool HasWork() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return dropped_ || !queue_.empty(); }
  bool IsRecoverableLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !dropped_ && (parked_ || is_unchanged_ || is_journaled_);
  }
  void Run();
  // Fetches some new copies, and returns how long to pause before fetching more.
  absl::Duration Fill();
  void Tell(const v1::DaemonMessage& message);
  void Publish(std::shared_ptr<Shard> shard);
  absl::Status Check();

  const Shard::Tell tell_;
  absl::Mutex loss_mutex_;
  std::optional<v1::DaemonMessage> loss_ ABSL_GUARDED_BY(loss_mutex_);
  std::optional<CommandHandler> handler_;
  std::chrono::duration<double> update_time_{};  // Only the thread uses this and the next.
  int failed_fills_ = 0;                         // in a row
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
  bool lacks_coordinator_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<v1::Stamp> parked_ ABSL_GUARDED_BY(mutex_);
  v1::Stamp last_queued_ ABSL_GUARDED_BY(mutex_);
  uint64_t attempt_ ABSL_GUARDED_BY(mutex_) = 0;  // the attempt of the last command that was begun
  // This snapshot's Pin may still be running, so its Release is also queued, to be repeated.
  uint64_t last_pinned_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<bool> finished_ = false;
  std::thread thread_;
};

}  // namespace zerod::server
