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
  // Returns the task's outcome, which can be had only once, or else the check's error.
  absl::Status Await(uint64_t ticket, const Task& check);
  absl::Status AwaitIdle(const Task& check);
  // For tasks whose tickets nobody keeps. Waits until at most `count` are unfinished, and returns
  // how many are, or the error of one that has ended.
  absl::StatusOr<size_t> AwaitAllBut(size_t count, const Task& check);
  // They return once the task no longer runs.
  void Drop(uint64_t ticket);
  void DropAll();

  // Returns the Background that owns the calling thread, or null.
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
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<bool> dropping_ = false;
  std::thread thread_;
};

}  // namespace zerod::client
