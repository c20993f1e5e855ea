// A pool of threads for the kernels' work. Highway's and OpenMP's do not let several callers share
// the workers, and promise no order of the tasks, on which fetches that follow an update rely.
#pragma once

#include <cstddef>
#include <memory>

#include "absl/functional/function_ref.h"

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
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace zerod::kernels
