#include "server/shard/undo_log.h"

#include <malloc.h>

#include "common/status.h"

namespace zerod::server {

void UndoLog::Save(Chunk& chunk, ArrayId array) {
  if (array == kWeights) array = kMaster;  // they follow from it
  absl::MutexLock lock(&mutex_);
  const auto [entry, is_first] = copies_.try_emplace({&chunk, array});
  if (!is_first) return;
  const size_t bytes = chunk.ArrayBytes(array);
  if (!budget_.Grow(reservation_, bytes + kChunkRecordBytes)) return;
  entry->second = std::make_unique_for_overwrite<std::byte[]>(bytes);
  chunk.Read(array, std::nullopt, entry->second.get());
}

absl::Status UndoLog::Revert(const Layout& layout, const TensorSet& tensors) {
  absl::MutexLock lock(&mutex_);
  for (const auto& [key, copy] : copies_) {
    const auto [chunk, array] = key;
    if (!tensors.Has(chunk->tensor_id())) continue;
    if (!copy) {
      return Fail(absl::StatusCode::kDataLoss, "a trainer was lost while it wrote '",
                  layout.tensors()[chunk->tensor_id()].name(),
                  "', and --memory had no room to keep the old values");
    }
    chunk->Write(array, std::nullopt, copy.get());
  }
  return absl::OkStatus();
}

void UndoLog::Clear() {
  absl::MutexLock lock(&mutex_);
  const bool large = reservation_ && reservation_.get_deleter().bytes > (size_t{16} << 20);
  copies_.clear();
  if (large) malloc_trim(0);  // what the budget gets back, the kernel must too
  reservation_.reset();
}

}  // namespace zerod::server
