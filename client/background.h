// Runs transfers on a thread of its own, one at a time and in order.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace zerod::client {

// For one caller at a time. The thread starts with the first task.
class Background {
 public:
  // A task must end by itself, and soon once `dropping()`. A wait asks its check between slices.
  using Task = std::function<absl::Status()>;

  ~Background();

  uint64_t Start(Task task);
  // The task's outcome, once; or the check's error.
  absl::Status Await(uint64_t ticket, const Task& check);
  absl::Status AwaitIdle(const Task& check);
  // For tasks whose tickets nobody keeps: how many are unfinished, or an error of one that is not.
  absl::StatusOr<size_t> AwaitAllBut(size_t count, const Task& check);
  // They return once the task no longer runs.
  void Drop(uint64_t ticket);
  void DropAll();

  // The one whose thread this is, or null.
  static const Background* OfThisThread();
  bool dropping() const { return dropping_; }

 private:
  void Run();
  absl::Status Wait(const std::function<bool()>& done, const Task& check)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StopRunning() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::map<uint64_t, Task> queued_ ABSL_GUARDED_BY(mutex_);
  uint64_t running_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, absl::Status> finished_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_ticket_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<bool> dropping_ = false;
  std::thread thread_;
};

}  // namespace zerod::client
