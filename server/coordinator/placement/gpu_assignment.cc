#include "server/coordinator/placement/gpu_assignment.h"

#include <algorithm>
#include <utility>

#include "common/footprint.h"
#include "server/coordinator/placement/gpu_limits.h"

namespace zerod::server {
namespace {

// Enough for every GPU to have work throughout backward.
constexpr uint64_t kStripesPerGpu = 16;
constexpr uint64_t kLargestChunkBytes = kMaxArrays * kFrameBytes + kGpuChunkRecordBytes;

// A move takes seconds, so it must bring at least an eighth of the overflow onto the GPUs.
constexpr uint64_t kLeastGainDivisor = 8;

uint64_t CountUsable(std::span<const uint64_t> gpu_bytes) {
  return std::ranges::count_if(gpu_bytes, [](uint64_t bytes) { return bytes > 0; });
}

// Lowers a shard's maximum on each GPU to the job's allowance, but only as far as `free_bytes` of
// main memory can take what the job has to give up.
void LowerToAllowance(const JobSetup& job, uint32_t shard, uint64_t free_bytes,
                      std::vector<uint64_t>& max_bytes) {
  const std::vector<uint64_t> own_bytes = MaxGpuBytes(job, shard, {});
  const std::vector<uint64_t> allowance_bytes = AllowancesOf(job, shard);
  uint64_t over = 0;
  for (size_t gpu = 0; gpu < own_bytes.size(); ++gpu) {
    over += own_bytes[gpu] > allowance_bytes[gpu] ? 1 : 0;
  }
  const uint64_t each_bytes = free_bytes / std::max<uint64_t>(over, 1);
  // Giving up a little is not worth a move.
  const uint64_t most_given_bytes =
      each_bytes < 4 * kLargestChunkBytes ? 0 : each_bytes - kLargestChunkBytes;
  for (size_t gpu = 0; gpu < own_bytes.size(); ++gpu) {
    const bool keeps_some = allowance_bytes[gpu] > 0 && own_bytes[gpu] > most_given_bytes;
    const uint64_t kept_bytes = keeps_some ? own_bytes[gpu] - most_given_bytes : 0;
    max_bytes[gpu] = std::min(max_bytes[gpu], std::max(allowance_bytes[gpu], kept_bytes));
  }
}

// The chunks that still fit on their GPUs, from the first on, stay. The rest will be assigned anew.
void UnassignExcess(std::span<PlannedChunk* const> chunks, std::vector<uint64_t> max_bytes) {
  for (PlannedChunk* chunk : chunks) {
    if (chunk->gpu != 0 && chunk->may_be_on_gpu &&
        kGpuScratchBytes + chunk->gpu_bytes() <= max_bytes[chunk->gpu - 1]) {
      max_bytes[chunk->gpu - 1] -= chunk->gpu_bytes();
    } else {
      chunk->placed_bytes.reset();
    }
  }
}

}  // namespace

uint64_t GpuCapacity(std::span<const uint64_t> gpu_bytes) {
  uint64_t total = 0;
  for (const uint64_t bytes : gpu_bytes) {
    total += bytes - std::min(bytes, kGpuScratchBytes + kLargestChunkBytes);
  }
  return total;
}

std::vector<uint64_t> MaxGpuBytes(const JobSetup& job, size_t shard,
                                  std::vector<uint64_t> free_bytes) {
  const auto& own_bytes = job.shards[shard].size.gpu_bytes();
  const int gpus = job.placement.daemons(static_cast<int>(shard)).gpus_size();
  free_bytes.resize(gpus);
  for (int gpu = 0; gpu < std::min(gpus, own_bytes.size()); ++gpu)
    free_bytes[gpu] += own_bytes[gpu];
  return free_bytes;
}

uint64_t LeastAllowance(const JobSetup& job, uint64_t state_bytes,
                        std::span<const Candidate> candidates, uint64_t staging_bytes) {
  uint64_t rest_bytes = state_bytes;
  uint64_t gpus = 0;
  for (const Candidate& candidate : candidates) {
    const uint64_t reserved_bytes = candidate.overhead_bytes + staging_bytes;
    rest_bytes -=
        std::min(rest_bytes, std::max(candidate.free_bytes, reserved_bytes) - reserved_bytes);
    gpus += CountUsable(candidate.gpu_bytes);
  }
  if (rest_bytes == 0 || gpus == 0) return 0;
  const uint64_t records_bytes = job.layout.chunks() * kGpuChunkRecordBytes;
  return (rest_bytes + records_bytes) / gpus + kGpuScratchBytes + 2 * kLargestChunkBytes;
}

void AssignGpus(std::span<PlannedChunk* const> chunks, std::span<const uint64_t> max_bytes,
                std::span<const uint64_t> allowance_bytes) {
  // What the new shard has on each GPU. The old state is in use while the new is made, so
  // `used_bytes` also counts what chunks give up.
  std::vector<uint64_t> shard_bytes(max_bytes.size(), kGpuScratchBytes);
  std::vector<uint64_t> used_bytes = shard_bytes;
  uint64_t wanted_bytes = 0;
  for (const PlannedChunk* chunk : chunks) {
    if (chunk->may_be_on_gpu) wanted_bytes += chunk->state_bytes();
    if (!chunk->placed_bytes || chunk->gpu == 0) continue;
    used_bytes[chunk->gpu - 1] += *chunk->placed_bytes + kGpuChunkRecordBytes;
  }
  const auto fits = [&](size_t gpu, uint64_t bytes) {
    return bytes == 0 || used_bytes[gpu] + bytes <= max_bytes[gpu];
  };
  const auto put = [&](PlannedChunk& chunk, size_t gpu, uint64_t more_bytes) {
    used_bytes[gpu] += more_bytes;
    shard_bytes[gpu] += chunk.gpu_bytes();
    chunk.gpu = gpu + 1;
  };

  const uint64_t stripe_bytes = std::min(wanted_bytes, GpuCapacity(max_bytes)) /
                                (kStripesPerGpu * std::max<uint64_t>(CountUsable(max_bytes), 1));
  const size_t none = max_bytes.size();
  size_t taker = none;
  uint64_t in_stripe = 0;
  for (PlannedChunk* chunk : chunks) {
    const uint32_t old_gpu = std::exchange(chunk->gpu, 0);
    const uint64_t bytes = chunk->gpu_bytes();
    if (!chunk->may_be_on_gpu || (chunk->placed_bytes && old_gpu == 0)) continue;
    if (chunk->placed_bytes) {
      const size_t gpu = old_gpu - 1;
      const uint64_t growth = bytes - std::min(bytes, *chunk->placed_bytes + kGpuChunkRecordBytes);
      const bool is_allowed =
          allowance_bytes.empty() || shard_bytes[gpu] + bytes <= allowance_bytes[gpu];
      if (is_allowed && fits(gpu, growth)) put(*chunk, gpu, growth);
      continue;
    }
    if (taker == none || in_stripe >= stripe_bytes || !fits(taker, bytes)) {
      taker = none;
      in_stripe = 0;
      for (size_t gpu = 0; gpu < max_bytes.size(); ++gpu) {
        if (fits(gpu, bytes) && (taker == none || used_bytes[gpu] < used_bytes[taker])) taker = gpu;
      }
    }
    in_stripe += bytes;
    if (taker != none) put(*chunk, taker, bytes);
  }
}

Relocation ReassignGpus(const JobSetup& job, std::span<const Candidate> candidates,
                        uint64_t staging_bytes) {
  if (job.tier != v1::TIER_GPU) return {};
  Stripes stripes(job);
  const auto chunks_by_shard = stripes.ChunksByPrimary();
  Relocation plan;
  std::vector<uint64_t> free_bytes;
  bool gives_up_some = false;
  uint64_t overflow_bytes = 0;
  uint64_t gained_bytes = 0;
  for (uint32_t shard = 0; shard < job.shards.size(); ++shard) {
    const auto found = std::ranges::find(candidates, job.shards[shard].daemon, &Candidate::daemon);
    const Candidate candidate = found == candidates.end() ? Candidate() : *found;
    free_bytes.push_back(candidate.free_bytes);
    std::vector<uint64_t> max_bytes = MaxGpuBytes(job, shard, candidate.gpu_bytes);
    LowerToAllowance(job, shard, std::max(candidate.free_bytes, staging_bytes) - staging_bytes,
                     max_bytes);
    const std::vector<PlannedChunk*>& chunks = chunks_by_shard[shard];
    std::vector<uint32_t> old_gpus(chunks.size());
    std::ranges::transform(chunks, old_gpus.begin(), &PlannedChunk::gpu);
    UnassignExcess(chunks, max_bytes);
    AssignGpus(chunks, max_bytes);
    for (size_t i = 0; i < chunks.size(); ++i) {
      const bool had_overflowed = chunks[i]->may_be_on_gpu && old_gpus[i] == 0;
      if (had_overflowed) overflow_bytes += chunks[i]->state_bytes();
      if (chunks[i]->gpu == old_gpus[i]) continue;
      if (found == candidates.end()) return {};
      plan.changed.insert(candidate.daemon);
      if (had_overflowed) gained_bytes += chunks[i]->state_bytes();
      gives_up_some |= !had_overflowed;
    }
  }
  plan.can_wait = !gives_up_some;
  if (plan.IsEmpty() || (plan.can_wait && gained_bytes * kLeastGainDivisor < overflow_bytes))
    return {};
  stripes.WriteTo(plan.next = job);
  for (size_t i = 0; i < free_bytes.size(); ++i) {
    const uint64_t max_bytes = job.shards[i].size.memory_bytes() + free_bytes[i];
    if (plan.next.shards[i].size.memory_bytes() > max_bytes) return {};
  }
  return plan;
}

}  // namespace zerod::server
