#include "server/shard/undo_log.h"

#include "common/status.h"

namespace zerod::server {

void UndoLog::Save(Chunk& chunk, const Blocks& blocks, ArrayId array) {
  if (array == kWeights) array = kMaster;  // they follow from it
  absl::MutexLock lock(&saving_);
  const auto [entry, is_first] = copies_.try_emplace({&chunk, array});
  if (is_first) entry->second = memory_.Copy(chunk.Values(blocks, array));
}

absl::Status UndoLog::Revert(Tier& tier, const TensorSet& tensors) {
  for (const auto& [key, copy] : copies_) {
    const auto [chunk, array] = key;
    if (!tensors.Has(chunk->tensor_id())) continue;
    if (!copy) {
      return Fail(absl::StatusCode::kDataLoss, "a trainer was lost or failed while it wrote '",
                  chunk->tensor().name(), "', and --memory had no room to keep the old values");
    }
    const PlaneSet planes = chunk->PlanesToWrite(array);
    ZEROD_ASSIGN_OR_RETURN(const Tier::Hold hold, tier.Acquire({chunk->batch(), planes, planes}));
    chunk->Write(hold.blocks, array, std::nullopt, copy.get());
  }
  return absl::OkStatus();
}

}  // namespace zerod::server
