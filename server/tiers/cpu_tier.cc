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
    const bool is_last = batch + 1 == blocks.size();
    ReturnPages({blocks[batch][0], is_last ? &memory.bytes().back() + 1 : blocks[batch + 1][0]});
  }

  Mapping memory;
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

  constexpr size_t kStretchBytes = size_t{32} << 20;
  const std::span<std::byte> memory = tier->memory.bytes();
  const auto fault_in = [&](size_t stretch) {
    const std::span<std::byte> rest = memory.subspan(stretch * kStretchBytes);
    Prefault(rest.first(std::min(kStretchBytes, rest.size())));
  };
  if (pool != nullptr) {
    pool->ParallelFor(AlignUp(total_bytes, kStretchBytes) / kStretchBytes, fault_in);
  }

  std::byte* next = memory.data();
  tier->blocks.reserve(batches.size());
  for (const ArrayBytes& batch : batches) {
    Blocks& blocks = tier->blocks.emplace_back();
    for (ArrayId array = 0; array < kMaxArrays; ++array) {
      blocks[array] = std::exchange(next, next + batch[array]);
    }
  }
  return tier;
}

}  // namespace zerod::server
