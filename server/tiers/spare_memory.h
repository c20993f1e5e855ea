// Copies of state, in what the budget and the host have to spare.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "absl/synchronization/mutex.h"
#include "server/tiers/memory_budget.h"

namespace zerod::server {

// Copies are cut from slabs, which go back to the kernel with their last copy. Thread-safe.
class SpareMemory {
 public:
  explicit SpareMemory(MemoryBudget& budget) : budget_(budget) {}

  // Copies up to kFrameBytes, or returns null if there is no room. A copy of zeros always succeeds.
  std::shared_ptr<const std::byte> Copy(std::span<const std::byte> values);
  // The size must be a multiple of kPieceAlignmentBytes. It returns null if there is no room.
  std::shared_ptr<std::byte> Allocate(size_t bytes);

 private:
  struct Slab;

  MemoryBudget& budget_;
  absl::Mutex mutex_;
  std::weak_ptr<Slab> open_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod::server
