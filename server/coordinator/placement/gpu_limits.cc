#include "server/coordinator/placement/gpu_limits.h"

#include <algorithm>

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

bool MayBeOnGpu(const JobSetup& job, const TensorLayout& tensor) {
  const uint64_t least_released = job.gpu_limits.least_released_elements();
  return tensor.trainable() || (tensor.kind() == v1::TENSOR_KIND_FROZEN && least_released > 0 &&
                                static_cast<uint64_t>(tensor.elements()) >= least_released);
}

uint64_t AllowanceOn(const JobSetup& job, const v1::Gpu& gpu) {
  const bool is_named = job.gpus.empty() || std::ranges::count(job.gpus, gpu.uuid()) > 0;
  if (job.tier != v1::TIER_GPU || !is_named) return 0;
  const auto& own = job.gpu_limits.own_allowance_bytes();
  const uint64_t allowance_bytes =
      own.contains(gpu.uuid()) ? own.at(gpu.uuid()) : job.gpu_limits.allowance_bytes();
  return gpu.has_default_budget() && allowance_bytes > 0 ? allowance_bytes : UINT64_MAX;
}

void KeepUsableGpus(const JobSetup& job, PeerId daemon, const v1::Endpoint& endpoint, Room& room) {
  const auto shard = std::ranges::find(job.shards, daemon, &JobSetup::Shard::daemon);
  for (int index = 0; index < endpoint.gpus_size(); ++index) {
    const v1::Gpu& gpu = endpoint.gpus(index);
    uint64_t& bytes = room.gpu_bytes[index];
    // Nobody has said what trainers need of this GPU.
    if (gpu.has_default_budget() && job.gpu_limits.allowance_bytes() == 0) {
      bytes -= std::min(bytes, gpu.budget_bytes() / 2);
    }
    const bool has_some = shard != job.shards.end() && index < shard->size.gpu_bytes_size();
    const uint64_t own_bytes = has_some ? shard->size.gpu_bytes(index) : 0;
    bytes = std::min(bytes, std::max(AllowanceOn(job, gpu), own_bytes) - own_bytes);
  }
}

}  // namespace zerod::server
