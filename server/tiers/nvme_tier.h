// The `nvme` tier: a shard's state on disk, streamed through a fixed pool of buffers.
//
// Every block has a place on one of the disks, which take turns. In a pass, reads run ahead by half
// the pool, and writes follow as blocks are returned. Sums and then weights also have a home in
// memory while the budget has that to spare; a block at home goes to disk only if it must give way.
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
  // Of kFrameBytes each. The caller has reserved them.
  size_t buffers = 0;
  // Told once that the state is lost, from any thread. It must not call back in.
  std::function<void(const absl::Status&)> on_failure;
  // A disk that finishes nothing for this long has failed.
  absl::Duration stall_timeout = absl::Minutes(2);
};

absl::StatusOr<std::unique_ptr<Tier>> MakeNvmeTier(std::span<const PlaneBytes> batches,
                                                   MemoryBudget& budget, const Disks& disks,
                                                   NvmeOptions options);

}  // namespace zerod::server
