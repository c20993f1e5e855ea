// The GPU limits that a job's trainers ask for.
#pragma once

#include <span>

#include "server/coordinator/job/membership.h"
#include "server/coordinator/job_setup.h"

namespace zerod::server {

// Returns the strictest of the trainers' limits, or the job's own if it has no trainer.
v1::GpuLimits GpuLimitsOf(std::span<Trainer* const> trainers, const JobSetup& job);

}  // namespace zerod::server
