// A pool of threads for the kernels' work. Highway's and OpenMP's do not let several callers share
// the workers, and promise no order of the tasks, on which fetches that follow an update rely.
#pragma once

#include <cstddef>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"

namespace zerod::kernels {

// Idle threads sleep. Thread-safe: concurrent loops share the workers.
class ThreadPool {
 public:
  // `threads` counts the caller of ParallelFor, which works too.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Runs task(0) to task(count - 1), started in ascending order, and returns when all have ended.
  void ParallelFor(size_t count, absl::FunctionRef<void(size_t)> task);

 private:
  struct Loop;

  bool ShouldWake() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !open_loops_.empty();
  }
  void Work();
  // Releases the mutex while the task runs.
  void RunNextTask(Loop& loop) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::vector<Loop*> open_loops_ ABSL_GUARDED_BY(mutex_);  // those with tasks yet to start
  size_t next_loop_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> workers_;
};

}  // namespace zerod::kernels
