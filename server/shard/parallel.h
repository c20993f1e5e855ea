// A parallel loop whose tasks can fail.
#pragma once

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "kernels/cpu/thread_pool.h"

namespace zerod::server {

// Runs every task, and returns one of the errors, if there are any.
inline absl::Status TryInParallel(kernels::ThreadPool& pool, size_t count,
                                  absl::FunctionRef<absl::Status(size_t)> task) {
  if (count == 1) return task(0);
  absl::Mutex mutex;
  absl::Status failure;
  pool.ParallelFor(count, [&](size_t index) {
    if (absl::Status status = task(index); !status.ok()) {
      absl::MutexLock lock(&mutex);
      failure.Update(std::move(status));
    }
  });
  return failure;
}

}  // namespace zerod::server
