#include "server/shard/versions.h"

#include "common/status.h"
#include "common/tensor_set.h"

namespace zerod::server {

void Versions::SaveForUndo(Chunk& chunk, const Blocks& blocks, ArrayId array) {
  if (!has_weights_) return;
  if (array == kWeights) array = kMaster;  // The weights follow from the master.
  absl::MutexLock lock(&saving_);
  for (ArrayId block = 0; block < kMaxArrays; ++block) {
    if (!chunk.BlocksOf(array)[block]) continue;
    const auto [entry, is_first] = undo_copies_.try_emplace({&chunk, block});
    if (is_first) entry->second = memory_.Copy(chunk.Stored(blocks, block));
  }
}

absl::Status Versions::OnRoster(const v1::Roster& roster) {
  snapshots_.BeginChange();
  const TensorSet reverted(roster.revert());
  for (const auto& [key, copy] : undo_copies_) {
    const auto [chunk, array] = key;
    if (!reverted.Has(chunk->tensor_id())) continue;
    if (!copy) {
      return Fail(absl::StatusCode::kDataLoss, "a trainer was lost or failed while it wrote '",
                  chunk->tensor().name(), "', and --memory had no room to keep the old values");
    }
    ZEROD_ASSIGN_OR_RETURN(const Tier::Loan loan,
                           store_.tier().Acquire(chunk->AccessToWrite(array)));
    chunk->Restore(loan.blocks, array, copy.get());
  }
  if (roster.writers().empty()) {
    undo_copies_.clear();
    if (!roster.members().empty()) has_weights_ = true;
  }
  return absl::OkStatus();
}

}  // namespace zerod::server
