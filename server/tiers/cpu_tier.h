// The `cpu` tier: a shard's state in main memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/footprint.h"
#include "common/os/mapping.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/kernels.h"
#include "server/tiers/memory_budget.h"

namespace zerod::server {

// Where one chunk's arrays are. Null where it has none.
struct ChunkArrays {
  std::byte* master = nullptr;
  std::byte* sum = nullptr;
  std::array<std::byte*, kernels::kMaxSlots> slots{};
  std::byte* weights = nullptr;  // in the tensor's dtype; may be `master`
};

// One mapping, zeroed and faulted in at once, so that a job that starts cannot run out later.
class CpuTier {
 public:
  static absl::StatusOr<CpuTier> Create(std::span<const ChunkFootprint> chunks,
                                        MemoryBudget& budget, kernels::ThreadPool& pool);

  const ChunkArrays& operator[](size_t chunk) const { return arrays_[chunk]; }

 private:
  MemoryBudget::Reservation reservation_;
  Mapping memory_;
  std::vector<ChunkArrays> arrays_;
};

}  // namespace zerod::server
