// How much of which GPUs a job may use, and for which tensors. zerod.v1.GpuLimits has the rules.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/coordinator/job_setup.h"
#include "server/coordinator/placement/candidate.h"

namespace zerod::server {

// Returns false if each trainer has its own copy of the tensor, which would be on the GPU twice.
bool MayBeOnGpu(const JobSetup& job, const TensorLayout& tensor);

// Returns the job's allowance on each GPU of a shard's daemon.
std::vector<uint64_t> AllowancesOf(const JobSetup& job, uint32_t shard);

// Lowers the `room` that no job has claimed on a daemon's GPUs to what this one may add.
void LimitGpuRoom(const JobSetup& job, PeerId daemon, const v1::Endpoint& endpoint, Room& room);

}  // namespace zerod::server
