// The `cpu` tier: a shard's state in main memory.
#pragma once

#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/cpu/thread_pool.h"
#include "server/tiers/tier.h"

namespace zerod::server {

size_t CpuTierBytes(std::span<const ArrayBytes> batches);

// The tier is one mapping, whose size the caller has reserved. With a `pool` it is faulted in at
// once, so that a job that starts cannot run out of memory later. A 16-bit model's sums are faulted
// in only by its pushes.
absl::StatusOr<std::unique_ptr<Tier>> MakeCpuTier(std::span<const ArrayBytes> batches,
                                                  kernels::ThreadPool* pool);

}  // namespace zerod::server
