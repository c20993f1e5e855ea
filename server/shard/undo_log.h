// What a write round has overwritten, so that a writer's death cannot leave a tensor torn.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "common/tensor_set.h"
#include "server/shard/chunk.h"
#include "server/tiers/memory_budget.h"

namespace zerod::server {

// Copies are kept while the budget has room. A write never fails for want of it. Thread-safe.
class UndoLog {
 public:
  explicit UndoLog(MemoryBudget& budget) : budget_(budget) {}

  // Call before each write of the array. Only the round's first call copies.
  void Save(Chunk& chunk, ArrayId array);
  // Gives these tensors their values from before the round. DATA_LOSS if a copy is missing.
  absl::Status Revert(const Layout& layout, const TensorSet& tensors);
  void Clear();

 private:
  MemoryBudget& budget_;
  absl::Mutex mutex_;
  MemoryBudget::Reservation reservation_ ABSL_GUARDED_BY(mutex_);
  // Null where there was no room.
  std::map<std::pair<Chunk*, ArrayId>, std::unique_ptr<std::byte[]>> copies_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod::server
