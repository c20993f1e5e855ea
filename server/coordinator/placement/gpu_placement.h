// Which GPU of its daemon holds each chunk. Daemons get their chunks first, as if their GPUs were
// more main memory; then each one's are spread over its GPUs.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/placement/placement.h"
#include "server/coordinator/placement/rebalance.h"

namespace zerod::server {

// The state that will surely fit on GPUs that have so much free.
uint64_t GpuCapacity(std::span<const uint64_t> gpu_bytes);

// With the size that it would have if all its chunks were in main memory.
JobSetup::Shard WithoutGpus(JobSetup::Shard shard);

// Place. A daemon gets more than its GPUs can hold only if those of all are too few.
absl::StatusOr<Plan> PlaceWithGpus(const JobSetup& job, std::span<const Room> rooms,
                                   uint64_t staging_bytes);

// The allowance with which a new job's remaining state just fits into the daemons' main memory.
uint64_t LeastAllowance(const JobSetup& job, std::span<const Candidate> offers,
                        uint64_t staging_bytes);

// Moves a gpu-tier job's chunks from main memory, in even stripes, as far as there is room. So what
// overflows is last in forward order. `rooms` are by shard.
void SpreadOverGpus(JobSetup& job, std::span<const Room> rooms);

// SpreadOverGpus for the chunks that have changed their daemons since `before`. The others stay
// where they were. The shards of `next` are WithoutGpus.
void SpreadMoved(const JobSetup& before, std::span<const Candidate> offers, JobSetup& next);

// Within each daemon, moves to main memory what the job may no longer have on a GPU, as far as
// there is room, and to the GPUs what has overflowed, if enough of it now fits to be worth the
// pause. It is empty if there is nothing to do.
Relocation RefitOnGpus(const JobSetup& job, std::span<const Candidate> offers,
                       uint64_t staging_bytes);

// Extend, with the allowances of `limits` if main memory can hold the rest, and otherwise with the
// job's. Chunks stay where they are, but one that outgrows its GPU or the allowance goes to main
// memory, and one that is unfrozen counts as new.
absl::StatusOr<JobSetup> ExtendWithGpus(const JobSetup& job, const v1::GpuLimits& limits,
                                        const v1::Amend& amend, const Layout& layout,
                                        const std::vector<Room>& rooms);

}  // namespace zerod::server
