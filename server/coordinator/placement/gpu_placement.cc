#include "server/coordinator/placement/gpu_placement.h"

#include <algorithm>
#include <optional>

#include "common/footprint.h"
#include "common/status.h"
#include "server/coordinator/placement/gpu_limits.h"

namespace zerod::server {
namespace {

// Enough for every GPU to have work throughout backward.
constexpr uint64_t kStripesPerGpu = 16;
constexpr uint64_t kLargestChunkBytes = kMaxArrays * kFrameBytes + kGpuChunkRecordBytes;

// A move takes seconds, so it must bring at least this share of the overflow onto the GPUs.
constexpr double kLeastGain = 0.125;

// Deals one shard's chunks.
class Dealer {
 public:
  // `state_bytes` is that of the shard's chunks that may be on a GPU.
  Dealer(const Room& room, JobSetup::Shard& shard, uint64_t state_bytes)
      : room_(room), shard_(shard), aside_(room.gpu_bytes.size()) {
    const auto usable = std::count_if(room.gpu_bytes.begin(), room.gpu_bytes.end(),
                                      [](uint64_t bytes) { return bytes > 0; });
    stripe_bytes_ = std::min(state_bytes, GpuCapacity(room.gpu_bytes)) /
                    (kStripesPerGpu * std::max<uint64_t>(usable, 1));
    shard.size.mutable_gpu_bytes()->Resize(static_cast<int>(room.gpu_bytes.size()), 0);
  }

  // GPUs are numbered as in Placement.Range. The memory that a chunk had before an amendment is no
  // other's, since it is still in use while the new state is made.
  void SetAside(uint32_t gpu, uint64_t state_bytes) {
    if (gpu != 0) aside_[gpu - 1] += state_bytes + kGpuChunkRecordBytes;
  }

  // A chunk stays where it was, unless it has outgrown its GPU or the job's share of that.
  uint32_t Keep(uint32_t gpu, uint64_t old_bytes, uint64_t state_bytes) {
    if (gpu == 0) return 0;
    const int index = static_cast<int>(gpu) - 1;
    if (state_bytes > old_bytes && !Fits(index, state_bytes - old_bytes)) return 0;
    const uint64_t taken_bytes = Taken(index) + state_bytes + kGpuChunkRecordBytes;
    if (!room_.kept_gpu_bytes.empty() && taken_bytes > room_.kept_gpu_bytes[index]) return 0;
    aside_[index] -= std::min(old_bytes, state_bytes) + kGpuChunkRecordBytes;
    return Put(index, state_bytes);
  }

  uint32_t Take(uint64_t state_bytes) {
    const uint64_t bytes = state_bytes + kGpuChunkRecordBytes;
    if (gpu_ < 0 || in_stripe_ >= stripe_bytes_ || !Fits(gpu_, bytes)) {
      gpu_ = -1;
      in_stripe_ = 0;
      for (int gpu = 0; gpu < shard_.size.gpu_bytes_size(); ++gpu) {
        if (Fits(gpu, bytes) && (gpu_ < 0 || Used(gpu) < Used(gpu_))) gpu_ = gpu;
      }
      if (gpu_ < 0) return 0;
    }
    in_stripe_ += bytes;
    return Put(gpu_, state_bytes);
  }

 private:
  uint64_t Taken(int gpu) const { return std::max(shard_.size.gpu_bytes(gpu), kGpuScratchBytes); }
  uint64_t Used(int gpu) const { return Taken(gpu) + aside_[gpu]; }
  bool Fits(int gpu, uint64_t bytes) const { return Used(gpu) + bytes <= room_.gpu_bytes[gpu]; }

  uint32_t Put(int gpu, uint64_t state_bytes) {
    shard_.size.set_gpu_bytes(gpu, Taken(gpu) + state_bytes + kGpuChunkRecordBytes);
    shard_.size.set_memory_bytes(shard_.size.memory_bytes() - state_bytes);
    shard_.spared_bytes += state_bytes;
    return gpu + 1;
  }

  const Room& room_;
  JobSetup::Shard& shard_;
  std::vector<uint64_t> aside_;
  uint64_t stripe_bytes_ = 0;
  uint64_t in_stripe_ = 0;
  int gpu_ = -1;
};

uint64_t StateBytes(const JobSetup& job, const TensorLayout& tensor, int64_t chunk) {
  return ChunkFootprint(tensor, tensor.ChunkElements(chunk), job.tier).memory_bytes -
         kChunkRecordBytes;
}

// A chunk before an amendment or a move, if it stays on its daemon.
struct Past {
  uint32_t gpu;
  uint64_t state_bytes;
};
// By the chunks' new numbers.
using Pasts = std::vector<std::optional<Past>>;

Pasts PastsOf(const JobSetup& job, const v1::Amend& amend, const Layout& layout) {
  const ChunkOwners owners = *ChunkOwners::Create(job.layout, job.placement);
  Pasts pasts(layout.chunks());
  for (int id = 0; id < amend.sources_size(); ++id) {
    if (amend.sources(id) < 0) continue;
    const TensorLayout& old = job.layout.tensors()[amend.sources(id)];
    const bool had_to_stay = !MayBeOnGpu(job, old);
    for (int64_t chunk = 0; chunk < old.chunks(); ++chunk) {
      const uint32_t gpu = owners.GpuOf(old.first_chunk() + chunk);
      if (gpu == 0 && had_to_stay) continue;
      pasts[layout.tensors()[id].first_chunk() + chunk] = {gpu, StateBytes(job, old, chunk)};
    }
  }
  return pasts;
}

Pasts PastsOf(const JobSetup& before, const JobSetup& next) {
  const ChunkOwners old_owners = *ChunkOwners::Create(before.layout, before.placement);
  const ChunkOwners owners = *ChunkOwners::Create(next.layout, next.placement);
  Pasts pasts(before.layout.chunks());
  for (const TensorLayout& tensor : before.layout.tensors()) {
    for (int64_t chunk = 0; chunk < tensor.chunks(); ++chunk) {
      const int64_t number = tensor.first_chunk() + chunk;
      if (before.shards[old_owners.Of(number)].daemon == next.shards[owners.Of(number)].daemon) {
        pasts[number] = {old_owners.GpuOf(number), StateBytes(before, tensor, chunk)};
      }
    }
  }
  return pasts;
}

// A shard may keep what it has on GPUs.
void AddOwn(const JobSetup::Shard& shard, Room& room) {
  for (int gpu = 0; gpu < shard.size.gpu_bytes_size(); ++gpu) {
    room.gpu_bytes[gpu] += shard.size.gpu_bytes(gpu);
  }
}

// Calls visit(a chunk's job-wide number, the size of its state, whether that may be on a GPU).
template <typename Visit>
void ForEachState(const JobSetup& job, const Visit& visit) {
  for (const TensorLayout& tensor : job.layout.tensors()) {
    const bool may_be_on_gpu = MayBeOnGpu(job, tensor);
    for (int64_t chunk = 0; chunk < tensor.chunks(); ++chunk) {
      visit(tensor.first_chunk() + chunk, StateBytes(job, tensor, chunk), may_be_on_gpu);
    }
  }
}

void Spread(JobSetup& job, std::span<const Room> rooms, Pasts pasts) {
  if (job.tier != v1::TIER_GPU) return;
  const ChunkOwners owners = *ChunkOwners::Create(job.layout, job.placement);
  std::vector<uint64_t> wanted_bytes(rooms.size());
  ForEachState(job, [&](int64_t number, uint64_t bytes, bool may_be_on_gpu) {
    if (may_be_on_gpu) wanted_bytes[owners.Of(number)] += bytes;
  });
  std::vector<Dealer> dealers;
  dealers.reserve(rooms.size());
  for (size_t i = 0; i < rooms.size(); ++i)
    dealers.emplace_back(rooms[i], job.shards[i], wanted_bytes[i]);
  pasts.resize(job.layout.chunks());
  for (int64_t number = 0; number < job.layout.chunks(); ++number) {
    if (const auto& past = pasts[number]) {
      dealers[owners.Of(number)].SetAside(past->gpu, past->state_bytes);
    }
  }
  job.placement.clear_ranges();
  v1::Placement::Range* range = nullptr;
  ForEachState(job, [&](int64_t number, uint64_t bytes, bool may_be_on_gpu) {
    const uint32_t daemon = owners.Of(number);
    const std::optional<Past>& past = pasts[number];
    const uint32_t gpu = !may_be_on_gpu ? 0
                         : past         ? dealers[daemon].Keep(past->gpu, past->state_bytes, bytes)
                                        : dealers[daemon].Take(bytes);
    if (range == nullptr || range->daemon() != daemon || range->gpu() != gpu) {
      range = job.placement.add_ranges();
      range->set_daemon(daemon);
      range->set_gpu(gpu);
    }
    range->set_chunks(range->chunks() + 1);
  });
  for (size_t i = 0; i < rooms.size(); ++i) {
    job.shards[i].size.set_overflow_bytes(wanted_bytes[i] - job.shards[i].spared_bytes);
  }
}

// For each shard of `next`: what its daemon offers on its GPUs, and what the job had there before.
std::vector<Room> GpuRooms(const JobSetup& before, std::span<const Candidate> offers,
                           const JobSetup& next) {
  std::vector<Room> rooms(next.shards.size());
  for (size_t i = 0; i < rooms.size(); ++i) {
    const PeerId daemon = next.shards[i].daemon;
    const auto offer = std::ranges::find(offers, daemon, &Candidate::daemon);
    if (offer != offers.end()) rooms[i].gpu_bytes = offer->gpu_bytes;
    rooms[i].gpu_bytes.resize(next.placement.daemons(static_cast<int>(i)).gpus_size());
    const auto old = std::ranges::find(before.shards, daemon, &JobSetup::Shard::daemon);
    if (old != before.shards.end()) AddOwn(*old, rooms[i]);
  }
  return rooms;
}

// Of the chunks that are on GPUs, those that still fit there, from the first on.
Pasts PastsThatFit(const JobSetup& job, const ChunkOwners& owners, std::vector<Room> rooms) {
  Pasts pasts(job.layout.chunks());
  ForEachState(job, [&](int64_t number, uint64_t bytes, bool may_be_on_gpu) {
    const uint32_t gpu = owners.GpuOf(number);
    if (gpu == 0 || !may_be_on_gpu) return;
    uint64_t& room_bytes = rooms[owners.Of(number)].gpu_bytes[gpu - 1];
    if (kGpuScratchBytes + bytes + kGpuChunkRecordBytes > room_bytes) return;
    room_bytes -= bytes + kGpuChunkRecordBytes;
    pasts[number] = {gpu, bytes};
  });
  return pasts;
}

// The allowance on each GPU of a shard, but more where `spare_bytes` of main memory could not take
// what the job would have to give up.
std::vector<uint64_t> KeptOnGpus(const JobSetup& job, size_t index, uint64_t spare_bytes) {
  const auto& own_bytes = job.shards[index].size.gpu_bytes();
  std::vector<uint64_t> kept_bytes;
  for (const v1::Gpu& gpu : job.placement.daemons(static_cast<int>(index)).gpus()) {
    kept_bytes.push_back(AllowanceOn(job, gpu));
  }
  uint64_t over = 0;
  for (int gpu = 0; gpu < own_bytes.size(); ++gpu) over += own_bytes[gpu] > kept_bytes[gpu] ? 1 : 0;
  const uint64_t each_bytes = spare_bytes / std::max<uint64_t>(over, 1);
  // Giving up a little is not worth a move.
  const uint64_t most_given_bytes =
      each_bytes < 4 * kLargestChunkBytes ? 0 : each_bytes - kLargestChunkBytes;
  for (int gpu = 0; gpu < own_bytes.size(); ++gpu) {
    if (kept_bytes[gpu] == 0 || own_bytes[gpu] <= most_given_bytes) continue;
    kept_bytes[gpu] = std::max(kept_bytes[gpu], own_bytes[gpu] - most_given_bytes);
  }
  return kept_bytes;
}

absl::StatusOr<JobSetup> ExtendWithin(const JobSetup& job, const v1::Amend& amend,
                                      const Layout& layout, std::vector<Room> rooms,
                                      bool gives_way) {
  JobSetup in_memory = job;
  std::vector<uint64_t> free_bytes;
  for (int i = 0; i < job.placement.daemons_size(); ++i) {
    KeepUsableGpus(job, job.shards[i].daemon, job.placement.daemons(i), rooms[i]);
    AddOwn(job.shards[i], rooms[i]);
    if (gives_way) rooms[i].kept_gpu_bytes = KeptOnGpus(job, i, UINT64_MAX);
    in_memory.shards[i] = WithoutGpus(job.shards[i]);
    const uint64_t spared = job.shards[i].spared_bytes;
    free_bytes.push_back(rooms[i].memory_bytes + std::max(GpuCapacity(rooms[i].gpu_bytes), spared) -
                         spared);
  }
  ZEROD_ASSIGN_OR_RETURN(JobSetup next, Extend(in_memory, amend, layout, free_bytes));
  Spread(next, rooms, PastsOf(job, amend, layout));
  return next;
}

}  // namespace

uint64_t GpuCapacity(std::span<const uint64_t> gpu_bytes) {
  uint64_t total = 0;
  for (const uint64_t bytes : gpu_bytes) {
    total += bytes - std::min(bytes, kGpuScratchBytes + kLargestChunkBytes);
  }
  return total;
}

JobSetup::Shard WithoutGpus(JobSetup::Shard shard) {
  shard.size.clear_gpu_bytes();
  shard.size.clear_overflow_bytes();
  shard.size.set_memory_bytes(shard.size.memory_bytes() + std::exchange(shard.spared_bytes, 0));
  return shard;
}

absl::StatusOr<Plan> PlaceWithGpus(const JobSetup& job, std::span<const Room> rooms,
                                   uint64_t staging_bytes) {
  uint64_t wanted_bytes = 0;
  ForEachState(job, [&](int64_t, uint64_t bytes, bool may_be_on_gpu) {
    if (may_be_on_gpu) wanted_bytes += bytes;
  });
  // With each byte that a daemon puts on a GPU, it gets its share of those that cannot be there.
  const double all_for_each =
      static_cast<double>(TotalFootprint(job.layout, job.tier).memory_bytes) /
      static_cast<double>(std::max<uint64_t>(wanted_bytes, 1));
  std::vector<uint64_t> on_gpus;
  std::vector<uint64_t> anywhere;
  for (const Room& room : rooms) {
    const uint64_t capacity = room.memory_bytes < staging_bytes ? 0 : GpuCapacity(room.gpu_bytes);
    anywhere.push_back(room.memory_bytes + std::min(capacity, wanted_bytes));
    const double share =
        static_cast<double>(staging_bytes) + static_cast<double>(capacity) * all_for_each;
    on_gpus.push_back(share < static_cast<double>(anywhere.back()) ? static_cast<uint64_t>(share)
                                                                   : anywhere.back());
  }
  if (job.tier == v1::TIER_GPU) {
    if (auto plan = Place(job.layout, job.tier, on_gpus, staging_bytes); plan.ok()) return plan;
  }
  return Place(job.layout, job.tier, anywhere, staging_bytes);
}

uint64_t LeastAllowance(const JobSetup& job, std::span<const Candidate> offers,
                        uint64_t staging_bytes) {
  uint64_t rest_bytes = TotalFootprint(job.layout, job.tier).memory_bytes;
  uint64_t gpus = 0;
  for (const Candidate& offer : offers) {
    const uint64_t kept_bytes = offer.overhead_bytes + staging_bytes;
    rest_bytes -= std::min(rest_bytes, std::max(offer.free_bytes, kept_bytes) - kept_bytes);
    gpus += std::ranges::count_if(offer.gpu_bytes, [](uint64_t bytes) { return bytes > 0; });
  }
  if (rest_bytes == 0 || gpus == 0) return 0;
  const uint64_t records_bytes = job.layout.chunks() * kGpuChunkRecordBytes;
  return (rest_bytes + records_bytes) / gpus + kGpuScratchBytes + 2 * kLargestChunkBytes;
}

void SpreadOverGpus(JobSetup& job, std::span<const Room> rooms) { Spread(job, rooms, {}); }

void SpreadMoved(const JobSetup& before, std::span<const Candidate> offers, JobSetup& next) {
  if (next.tier != v1::TIER_GPU) return;
  Spread(next, GpuRooms(before, offers, next), PastsOf(before, next));
}

Relocation RefitOnGpus(const JobSetup& job, std::span<const Candidate> offers,
                       uint64_t staging_bytes) {
  if (job.tier != v1::TIER_GPU) return {};
  std::vector<Room> rooms = GpuRooms(job, offers, job);
  Relocation plan{job};
  for (size_t i = 0; i < rooms.size(); ++i) {
    const auto offer = std::ranges::find(offers, job.shards[i].daemon, &Candidate::daemon);
    const uint64_t free_bytes = offer == offers.end() ? 0 : offer->free_bytes;
    const auto kept_bytes = KeptOnGpus(job, i, free_bytes - std::min(free_bytes, staging_bytes));
    for (size_t gpu = 0; gpu < kept_bytes.size(); ++gpu) {
      rooms[i].gpu_bytes[gpu] = std::min(rooms[i].gpu_bytes[gpu], kept_bytes[gpu]);
    }
    plan.next.shards[i] = WithoutGpus(job.shards[i]);
  }
  const ChunkOwners before = *ChunkOwners::Create(job.layout, job.placement);
  Spread(plan.next, rooms, PastsThatFit(job, before, rooms));

  const ChunkOwners after = *ChunkOwners::Create(job.layout, plan.next.placement);
  bool gives_up_some = false;
  uint64_t overflow_bytes = 0;
  uint64_t gained_bytes = 0;
  ForEachState(job, [&](int64_t number, uint64_t bytes, bool may_be_on_gpu) {
    const bool had_overflowed = may_be_on_gpu && before.GpuOf(number) == 0;
    if (had_overflowed) overflow_bytes += bytes;
    if (before.GpuOf(number) == after.GpuOf(number)) return;
    plan.changed.insert(job.shards[before.Of(number)].daemon);
    had_overflowed ? void(gained_bytes += bytes) : void(gives_up_some = true);
  });
  if (!gives_up_some &&
      static_cast<double>(gained_bytes) < kLeastGain * static_cast<double>(overflow_bytes)) {
    return {};
  }
  for (size_t i = 0; i < rooms.size(); ++i) {
    if (!plan.changed.contains(job.shards[i].daemon)) continue;
    const auto offer = std::ranges::find(offers, job.shards[i].daemon, &Candidate::daemon);
    if (offer == offers.end() || plan.next.shards[i].size.memory_bytes() >
                                     job.shards[i].size.memory_bytes() + offer->free_bytes) {
      return {};
    }
  }
  plan.can_wait = !gives_up_some && !plan.IsEmpty();
  return plan;
}

absl::StatusOr<JobSetup> ExtendWithGpus(const JobSetup& job, const v1::GpuLimits& limits,
                                        const v1::Amend& amend, const Layout& layout,
                                        const std::vector<Room>& rooms) {
  JobSetup limited = job;
  limited.gpu_limits = limits;
  limited.gpu_limits.set_least_released_elements(job.gpu_limits.least_released_elements());
  absl::StatusOr<JobSetup> next = ExtendWithin(limited, amend, layout, rooms, /*gives_way=*/true);
  bool fits = next.ok();
  for (size_t i = 0; fits && i < rooms.size(); ++i) {
    fits = next->shards[i].size.memory_bytes() <=
           job.shards[i].size.memory_bytes() + rooms[i].memory_bytes;
  }
  return fits ? next : ExtendWithin(job, amend, layout, rooms, /*gives_way=*/false);
}

}  // namespace zerod::server
