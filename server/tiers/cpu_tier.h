// The `cpu` tier: a shard's state in main memory.
#pragma once

#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/cpu/thread_pool.h"
#include "server/tiers/memory_budget.h"
#include "server/tiers/tier.h"

namespace zerod::server {

// One mapping, faulted in at once, so that a job that starts cannot run out later.
absl::StatusOr<std::unique_ptr<Tier>> MakeCpuTier(std::span<const PlaneBytes> batches,
                                                  MemoryBudget& budget, kernels::ThreadPool& pool);

}  // namespace zerod::server
