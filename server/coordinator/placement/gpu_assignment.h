// Which GPU of its daemon holds each chunk. The chunk's daemon is chosen first.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/coordinator/job_setup.h"
#include "server/coordinator/placement/candidate.h"
#include "server/coordinator/placement/stripes.h"

namespace zerod::server {

// Returns how much will surely fit on GPUs that have so much free.
uint64_t GpuCapacity(std::span<const uint64_t> gpu_bytes);

// Returns the most that a shard may have on each GPU: what it has, and what is free.
std::vector<uint64_t> MaxGpuBytes(const JobSetup& job, size_t shard,
                                  std::vector<uint64_t> free_bytes);

// Returns the allowance with which the rest of a new job's `state_bytes` just fits into the
// candidates' main memory.
uint64_t LeastAllowance(const JobSetup& job, uint64_t state_bytes,
                        std::span<const Candidate> candidates, uint64_t staging_bytes);

// Sets the `gpu` of one shard's chunks, which are in forward order. Those that have no place yet go
// to the GPUs in even stripes as far as there is room, so what overflows is last in forward order.
// The others stay, but go to main memory if they outgrow their GPU's `max_bytes` or its allowance.
// `allowance_bytes` may be empty.
void AssignGpus(std::span<PlannedChunk* const> chunks, std::span<const uint64_t> max_bytes,
                std::span<const uint64_t> allowance_bytes = {});

// Within each daemon, moves to main memory what the job may no longer have on a GPU, as far as
// there is room, and to the GPUs what has overflowed, if enough of it now fits to be worth the
// pause.
Relocation ReassignGpus(const JobSetup& job, std::span<const Candidate> candidates,
                        uint64_t staging_bytes);

}  // namespace zerod::server
