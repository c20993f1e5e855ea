// The `nvme` tier: a shard's state on disk, streamed through a fixed pool of buffers.
//
// Blocks are striped over the disks. In a pass, reads run ahead by half the pool, and writes follow
// as blocks are returned. Sums, and then weights, are also cached while the budget has memory to
// spare. A cached block is written to disk only when the cache must shrink.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/tiers/disks.h"
#include "server/tiers/memory_budget.h"
#include "server/tiers/tier.h"

namespace zerod::server {

struct NvmeOptions {
  // The number of buffers, each of kFrameBytes. The caller has reserved them.
  size_t buffers = 0;
  // It is called once, from any thread, if the state is lost. It must not use the tier.
  std::function<void(const absl::Status&)> on_failure;
  // A disk that finishes nothing for this long has failed.
  absl::Duration stall_timeout = absl::Minutes(2);
};

absl::StatusOr<std::unique_ptr<Tier>> MakeNvmeTier(std::span<const ArrayBytes> batches,
                                                   MemoryBudget& budget, const Disks& disks,
                                                   NvmeOptions options);

}  // namespace zerod::server
