// The earlier values that a shard keeps while its state changes: for its snapshots, and to undo a
// write round, so that a writer's death cannot leave a tensor half written.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <utility>

#include "server/shard/snapshots.h"

namespace zerod::server {

// Undo copies are kept while there is spare memory. A write never fails for want of it.
class Versions {
 public:
  Versions(const Store& store, MemoryBudget& budget, Snapshots::OnAbandoned on_abandoned)
      : store_(store), snapshots_(store, budget, std::move(on_abandoned)), memory_(budget) {}

  Snapshots& snapshots() { return snapshots_; }

  // Call this before acquiring an access, from any thread. No snapshot holds the sums.
  absl::Status Preserve(const Access& access) {
    return snapshots_.Preserve(access.batch, access.written & ~Only(kSum));
  }
  // Call this before each write of an array, from any thread. Only a round's first call copies.
  void SaveForUndo(Chunk& chunk, const Blocks& blocks, ArrayId array);
  // Restores the tensors that the roster reverts, and ends the write round unless the roster has
  // writers. No write may be in flight. It fails with DATA_LOSS if a copy is missing.
  absl::Status OnRoster(const v1::Roster& roster);

 private:
  const Store& store_;
  Snapshots snapshots_;
  SpareMemory memory_;
  // Until the first round has ended, there is nothing to undo.
  std::atomic<bool> has_weights_ = false;
  absl::Mutex saving_;
  // By chunk and block, as the bytes are stored. A copy is null where there was no room for it.
  std::map<std::pair<Chunk*, ArrayId>, std::shared_ptr<const std::byte>> undo_copies_;
};

}  // namespace zerod::server
