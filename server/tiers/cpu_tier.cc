#include "server/tiers/cpu_tier.h"

#include <algorithm>
#include <utility>

#include "common/status.h"

namespace zerod::server {

absl::StatusOr<CpuTier> CpuTier::Create(std::span<const ChunkFootprint> chunks,
                                        MemoryBudget& budget, kernels::ThreadPool& pool) {
  size_t array_bytes = 0;
  size_t total_bytes = 0;
  for (const ChunkFootprint& chunk : chunks) {
    array_bytes += chunk.ArrayBytes();
    total_bytes += chunk.TotalBytes();
  }
  CpuTier tier;
  ZEROD_ASSIGN_OR_RETURN(tier.reservation_, budget.Reserve(total_bytes, kReservePatience));
  ZEROD_ASSIGN_OR_RETURN(tier.memory_, Mapping::Private(array_bytes));

  constexpr size_t kBlockBytes = size_t{32} << 20;
  const std::span<std::byte> memory = tier.memory_.bytes();
  pool.ParallelFor(AlignUp(array_bytes, kBlockBytes) / kBlockBytes, [&](size_t block) {
    const std::span<std::byte> rest = memory.subspan(block * kBlockBytes);
    Prefault(rest.first(std::min(kBlockBytes, rest.size())));
  });

  std::byte* next = memory.data();
  const auto take = [&](size_t bytes) {
    return bytes == 0 ? nullptr : std::exchange(next, next + bytes);
  };
  tier.arrays_.reserve(chunks.size());
  for (const ChunkFootprint& chunk : chunks) {
    ChunkArrays& arrays = tier.arrays_.emplace_back();
    arrays.master = take(chunk.master_bytes);
    arrays.sum = take(chunk.sum_bytes);
    for (size_t slot = 0; slot < chunk.slots; ++slot) arrays.slots[slot] = take(chunk.slot_bytes);
    arrays.weights = chunk.weights_bytes > 0 ? take(chunk.weights_bytes) : arrays.master;
  }
  return tier;
}

}  // namespace zerod::server
