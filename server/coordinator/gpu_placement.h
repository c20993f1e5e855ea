// Which GPU of its daemon holds each chunk. Daemons get their chunks first, as if their GPUs were
// more main memory; then each one's are spread over its GPUs.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/placement.h"

namespace zerod::server {

// Leaves no room on the GPUs that a job of this tier and these `gpus` may not use.
void KeepUsableGpus(v1::Tier tier, std::span<const std::string> gpus, const v1::Endpoint& daemon,
                    Room& room);

// The state that will surely fit on GPUs that have so much free.
uint64_t GpuCapacity(std::span<const uint64_t> gpu_bytes);

// With the size that it would have if all its chunks were in main memory.
JobSetup::Shard WithoutGpus(JobSetup::Shard shard);

// Place. Main memory gets a share only if the GPUs cannot hold all.
absl::StatusOr<Plan> PlaceWithGpus(const Layout& layout, v1::Tier tier, std::span<const Room> rooms,
                                   uint64_t staging_bytes);

// Moves a gpu-tier job's chunks from main memory, in even stripes, as far as there is room. So what
// overflows is last in forward order. `rooms` are by shard.
void SpreadOverGpus(JobSetup& job, std::span<const Room> rooms);

// SpreadOverGpus for the chunks that have changed their daemons since `before`. The others stay
// where they were. The shards of `next` are WithoutGpus.
void SpreadMoved(const JobSetup& before, std::span<const Offer> offers, JobSetup& next);

// Extend. Chunks stay where they are, but one that outgrows its GPU goes to main memory.
absl::StatusOr<JobSetup> ExtendWithGpus(const JobSetup& job, const v1::Amend& amend,
                                        const Layout& layout, std::vector<Room> rooms);

}  // namespace zerod::server
