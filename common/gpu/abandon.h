// What becomes of memory that a hung GPU's work may refer to. CUDA would wait for that work before
// it frees, closes or unpins any, and memory that is pinned must stay mapped.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "absl/base/const_init.h"
#include "absl/synchronization/mutex.h"

namespace zerod::gpu {

// Keeps it for as long as the process lives.
inline void Abandon(std::shared_ptr<const void> owner) {
  static absl::Mutex mutex(absl::kConstInit);
  static auto& kept = *new std::vector<std::shared_ptr<const void>>;
  absl::MutexLock lock(&mutex);
  kept.push_back(std::move(owner));
}

}  // namespace zerod::gpu
