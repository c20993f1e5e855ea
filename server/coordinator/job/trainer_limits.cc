#include "server/coordinator/job/trainer_limits.h"

#include <algorithm>
#include <cstdint>
#include <string>

namespace zerod::server {
namespace {

void Lower(uint64_t& allowance_bytes, uint64_t bytes) {
  if (allowance_bytes == 0 || bytes < allowance_bytes) allowance_bytes = bytes;
}

bool HasGpu(const JobSetup& job, const std::string& uuid) {
  return std::ranges::any_of(job.placement.daemons(), [&](const v1::Endpoint& daemon) {
    return std::ranges::count(daemon.gpus(), uuid, &v1::Gpu::uuid) > 0;
  });
}

}  // namespace

v1::GpuLimits GpuLimitsOf(std::span<Trainer* const> trainers, const JobSetup& job) {
  if (trainers.empty()) return job.gpu_limits;
  v1::GpuLimits limits;
  uint64_t allowance_bytes = 0;
  uint64_t least_released = 0;
  bool all_release = true;
  for (const Trainer* trainer : trainers) {
    least_released = std::max(least_released, trainer->least_released_elements);
    all_release &= trainer->least_released_elements > 0;
    const v1::GpuAllowance& own = trainer->gpu_allowance;
    if (own.bytes() == 0) continue;
    Lower(allowance_bytes, own.bytes());
    if (HasGpu(job, own.uuid()))
      Lower((*limits.mutable_own_allowance_bytes())[own.uuid()], own.bytes());
  }
  limits.set_allowance_bytes(allowance_bytes);
  if (allowance_bytes == 0) limits = job.gpu_limits;
  limits.set_least_released_elements(all_release ? least_released : 0);
  return limits;
}

}  // namespace zerod::server
