#include "server/coordinator/placement/gpu_limits.h"

#include <algorithm>

namespace zerod::server {
namespace {

uint64_t AllowanceOn(const JobSetup& job, const v1::Gpu& gpu) {
  const bool is_named = job.gpus.empty() || std::ranges::count(job.gpus, gpu.uuid()) > 0;
  if (job.tier != v1::TIER_GPU || !is_named) return 0;
  const auto& own = job.gpu_limits.own_allowance_bytes();
  const uint64_t allowance_bytes =
      own.contains(gpu.uuid()) ? own.at(gpu.uuid()) : job.gpu_limits.allowance_bytes();
  return gpu.has_default_budget() && allowance_bytes > 0 ? allowance_bytes : UINT64_MAX;
}

}  // namespace

bool MayBeOnGpu(const JobSetup& job, const TensorLayout& tensor) {
  const uint64_t least_released = job.gpu_limits.least_released_elements();
  return tensor.trainable() || (tensor.kind() == v1::TENSOR_KIND_FROZEN && least_released > 0 &&
                                static_cast<uint64_t>(tensor.elements()) >= least_released);
}

std::vector<uint64_t> AllowancesOf(const JobSetup& job, uint32_t shard) {
  std::vector<uint64_t> bytes;
  for (const v1::Gpu& gpu : job.placement.daemons(static_cast<int>(shard)).gpus()) {
    bytes.push_back(AllowanceOn(job, gpu));
  }
  return bytes;
}

void LimitGpuRoom(const JobSetup& job, PeerId daemon, const v1::Endpoint& endpoint, Room& room) {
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
