#include "server/tiers/cpu_tier.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/os/mapping.h"
#include "common/status.h"

namespace zerod::server {
namespace {

struct CpuTier final : Tier {
  absl::StatusOr<Hold> Acquire(const Access& access) override { return Hold{blocks[access.batch]}; }

  MemoryBudget::Reservation reservation;
  Mapping memory;
  std::vector<Blocks> blocks;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tier>> MakeCpuTier(std::span<const PlaneBytes> batches,
                                                  MemoryBudget& budget, kernels::ThreadPool& pool) {
  size_t total_bytes = 0;
  for (const PlaneBytes& batch : batches) {
    total_bytes = std::accumulate(batch.begin(), batch.end(), total_bytes);
  }
  auto tier = std::make_unique<CpuTier>();
  ZEROD_ASSIGN_OR_RETURN(tier->reservation, budget.Reserve(total_bytes, kReservePatience));
  ZEROD_ASSIGN_OR_RETURN(tier->memory, Mapping::Private(total_bytes));

  constexpr size_t kStretchBytes = size_t{32} << 20;
  const std::span<std::byte> memory = tier->memory.bytes();
  pool.ParallelFor(AlignUp(total_bytes, kStretchBytes) / kStretchBytes, [&](size_t stretch) {
    const std::span<std::byte> rest = memory.subspan(stretch * kStretchBytes);
    Prefault(rest.first(std::min(kStretchBytes, rest.size())));
  });

  std::byte* next = memory.data();
  tier->blocks.reserve(batches.size());
  for (const PlaneBytes& batch : batches) {
    Blocks& blocks = tier->blocks.emplace_back();
    for (int plane = 0; plane < kPlanes; ++plane) {
      blocks[plane] = batch[plane] == 0 ? nullptr : std::exchange(next, next + batch[plane]);
    }
  }
  return tier;
}

}  // namespace zerod::server
