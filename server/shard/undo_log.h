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
#include "server/tiers/spare_memory.h"

namespace zerod::server {

// Copies are kept while there is room. A write never fails for want of it.
class UndoLog {
 public:
  explicit UndoLog(MemoryBudget& budget) : memory_(budget) {}

  // Call before each write of the array. Only the round's first call copies. Thread-safe.
  void Save(Chunk& chunk, const Blocks& blocks, ArrayId array);

  // Neither may run beside a write.
  // Gives these tensors their values from before the round. DATA_LOSS if a copy is missing.
  absl::Status Revert(Tier& tier, const TensorSet& tensors);
  void Clear() { copies_.clear(); }

 private:
  SpareMemory memory_;
  absl::Mutex saving_;
  // Null where there was no room.
  std::map<std::pair<Chunk*, ArrayId>, std::shared_ptr<const std::byte>> copies_;
};

}  // namespace zerod::server
