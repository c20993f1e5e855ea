#include "server/tiers/cpu_tier.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/os/mapping.h"
#include "common/status.h"

namespace zerod::server {
namespace {

struct CpuTier final : Tier {
  absl::StatusOr<Loan> Acquire(const Access& access) override { return Loan{blocks[access.batch]}; }

  void Retire(size_t batch) override {
    ReturnPages({blocks[batch][kSum], blocks[batch + 1][kSum]});
    ReturnPages({blocks[batch][kWeights], blocks[batch + 1][kWeights]});
  }

  Mapping memory;
  // All sums follow the other blocks. A last entry, of no batch, shows where each part ends.
  std::vector<Blocks> blocks;
};

}  // namespace

size_t CpuTierBytes(std::span<const ArrayBytes> batches) {
  size_t total_bytes = 0;
  for (const ArrayBytes& batch : batches) {
    total_bytes = std::accumulate(batch.begin(), batch.end(), total_bytes);
  }
  return total_bytes;
}

absl::StatusOr<std::unique_ptr<Tier>> MakeCpuTier(std::span<const ArrayBytes> batches,
                                                  kernels::ThreadPool* pool) {
  const size_t total_bytes = CpuTierBytes(batches);
  auto tier = std::make_unique<CpuTier>();
  ZEROD_ASSIGN_OR_RETURN(tier->memory, Mapping::Private(total_bytes));

  size_t sums_bytes = 0;
  for (const ArrayBytes& batch : batches) sums_bytes += batch[kSum];
  std::span<std::byte> memory = tier->memory.bytes();
  const std::span<std::byte> sums = memory.last(sums_bytes);
  std::byte* next = memory.data();
  std::byte* next_sum = sums.data();
  tier->blocks.reserve(batches.size() + 1);
  for (const ArrayBytes& batch : batches) {
    Blocks& blocks = tier->blocks.emplace_back();
    blocks[kSum] = std::exchange(next_sum, next_sum + batch[kSum]);
    for (ArrayId array = kWeights; array < kMaxArrays; ++array) {
      blocks[array] = std::exchange(next, next + batch[array]);
    }
  }
  tier->blocks.push_back({next_sum, next});

  // A 16-bit model's chunks may never touch half of each sum, which then takes no memory.
  if (std::ranges::any_of(batches, [](const ArrayBytes& batch) { return batch[kMaster] > 0; })) {
    UseSmallPages(sums);
    memory = memory.first(total_bytes - sums_bytes);
  }
  constexpr size_t kStretchBytes = size_t{32} << 20;
  const auto fault_in = [&](size_t stretch) {
    const std::span<std::byte> rest = memory.subspan(stretch * kStretchBytes);
    Prefault(rest.first(std::min(kStretchBytes, rest.size())));
  };
  if (pool != nullptr) {
    pool->ParallelFor(AlignUp(memory.size(), kStretchBytes) / kStretchBytes, fault_in);
  }
  return tier;
}

}  // namespace zerod::server
