// How much of which GPUs a job may use, and for which tensors. zerod.v1.GpuLimits has the rules.
#pragma once

#include <cstdint>
#include <span>

#include "server/coordinator/job/membership.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/placement/candidate.h"

namespace zerod::server {

// The strictest of the trainers'.
v1::GpuLimits GpuLimitsOf(std::span<Trainer* const> trainers, const JobSetup& job);

// A tensor of which each trainer has its own copy would otherwise be on the GPU twice.
bool MayBeOnGpu(const JobSetup& job, const TensorLayout& tensor);

// The most that the job may have on that GPU, however much room its budget has.
uint64_t AllowanceOn(const JobSetup& job, const v1::Gpu& gpu);

// Cuts the `room` that no job has claimed on a daemon's GPUs to what this one may add.
void KeepUsableGpus(const JobSetup& job, PeerId daemon, const v1::Endpoint& endpoint, Room& room);

}  // namespace zerod::server
