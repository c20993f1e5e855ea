#include "server/coordinator/placement/stripes.h"

#include <algorithm>
#include <numbers>
#include <numeric>
#include <utility>

#include "server/coordinator/placement/gpu_limits.h"

namespace zerod::server {
namespace {

using Range = v1::Placement::Range;

PlannedChunk ChunkOf(const JobSetup& job, const TensorLayout& tensor, int64_t index) {
  const Footprint size = ChunkFootprint(tensor, tensor.ChunkElements(index), job.tier);
  return {.memory_bytes = static_cast<uint32_t>(size.memory_bytes),
          .disk_bytes = static_cast<uint32_t>(size.disk_bytes),
          .may_be_on_gpu = job.tier == v1::TIER_GPU && MayBeOnGpu(job, tensor)};
}

Stripe StripeOf(const Range* range) {
  if (range == nullptr) return {.is_new = true};
  Stripe stripe{.whole = {range->daemon()},
                .filling = {range->filling().begin(), range->filling().end()},
                .leaving = {range->leaving().begin(), range->leaving().end()}};
  stripe.whole.insert(stripe.whole.end(), range->backups().begin(), range->backups().end());
  return stripe;
}

bool HaveSameRoles(const Range& a, const Range& b) {
  return a.daemon() == b.daemon() && std::ranges::equal(a.backups(), b.backups()) &&
         std::ranges::equal(a.filling(), b.filling()) &&
         std::ranges::equal(a.leaving(), b.leaving());
}

void AddChunk(const PlannedChunk& chunk, JobSetup::Shard& shard) {
  v1::ShardSize& size = shard.size;
  const uint64_t spared_bytes = chunk.gpu == 0 ? 0 : chunk.state_bytes();
  ++shard.chunks;
  shard.spared_bytes += spared_bytes;
  size.set_memory_bytes(size.memory_bytes() + chunk.memory_bytes - spared_bytes);
  size.set_disk_bytes(size.disk_bytes() + chunk.disk_bytes);
  if (chunk.gpu != 0) {
    const int gpu = static_cast<int>(chunk.gpu) - 1;
    size.set_gpu_bytes(gpu, std::max(size.gpu_bytes(gpu), kGpuScratchBytes) + chunk.gpu_bytes());
  } else if (chunk.may_be_on_gpu) {
    size.set_overflow_bytes(size.overflow_bytes() + chunk.state_bytes());
  }
}

}  // namespace

uint64_t Stripe::TotalBytes() const {
  uint64_t bytes = 0;
  for (const PlannedChunk& chunk : chunks) bytes += chunk.total_bytes();
  return bytes;
}

bool Stripe::Leaves(uint32_t shard) const { return std::ranges::count(leaving, shard) > 0; }

std::vector<uint32_t> Stripe::Copies() const {
  std::vector<uint32_t> shards = whole;
  shards.insert(shards.end(), filling.begin(), filling.end());
  return shards;
}

std::vector<uint32_t> Stripe::StayingCopies() const {
  std::vector<uint32_t> shards = Copies();
  std::erase_if(shards, [&](uint32_t shard) { return Leaves(shard); });
  return shards;
}

Stripes::Stripes(const JobSetup& job, std::span<const Candidate> candidates)
    : tier_(job.tier), endpoints_(job.placement.daemons().begin(), job.placement.daemons().end()) {
  for (const JobSetup::Shard& shard : job.shards) {
    shards_.push_back({.daemon = shard.daemon, .checkpoint_roots = shard.checkpoint_roots});
  }
  for (const Candidate& candidate : candidates) {
    if (std::ranges::count(job.shards, candidate.daemon, &JobSetup::Shard::daemon) > 0) continue;
    shards_.push_back({.daemon = candidate.daemon, .checkpoint_roots = candidate.checkpoint_roots});
    shards_.back().size.set_memory_bytes(candidate.overhead_bytes);
    endpoints_.push_back(candidate.endpoint);
  }
  std::vector<int32_t> sources(job.layout.tensors().size(), -1);
  if (!job.shards.empty()) std::iota(sources.begin(), sources.end(), 0);
  Cut(job, job, sources);
  const std::vector<JobSetup::Shard> only_chunks = Shards();
  for (size_t i = 0; i < job.shards.size(); ++i) {
    shards_[i].size.set_memory_bytes(job.shards[i].size.memory_bytes() -
                                     only_chunks[i].size.memory_bytes());
  }
}

void Stripes::Amend(const JobSetup& job, const JobSetup& next, std::span<const int32_t> sources) {
  for (JobSetup::Shard& shard : shards_) {
    shard.size.set_memory_bytes(shard.size.memory_bytes() +
                                TensorRecordsBytes(next.layout.names()) -
                                TensorRecordsBytes(job.layout.names()));
  }
  Cut(job, next, sources);
}

void Stripes::Cut(const JobSetup& job, const JobSetup& next, std::span<const int32_t> sources) {
  std::vector<int64_t> range_ends;
  int64_t range_end = 0;
  for (const Range& range : job.placement.ranges()) {
    range_ends.push_back(range_end += static_cast<int64_t>(range.chunks()));
  }
  stripes_.clear();
  chunks_.clear();
  chunks_.reserve(next.layout.chunks());  // the stripes point into it
  const Range* last_range = nullptr;
  uint64_t total_bytes = 0;
  for (size_t id = 0; id < sources.size(); ++id) {
    const TensorLayout& tensor = next.layout.tensors()[id];
    for (int64_t index = 0; index < tensor.chunks(); ++index) {
      PlannedChunk& chunk = chunks_.emplace_back(ChunkOf(next, tensor, index));
      total_bytes += chunk.total_bytes();
      const Range* range = nullptr;
      if (sources[id] >= 0) {
        const TensorLayout& source = job.layout.tensors()[sources[id]];
        const auto found = std::ranges::upper_bound(range_ends, source.first_chunk() + index);
        range = &job.placement.ranges(static_cast<int>(found - range_ends.begin()));
        chunk.gpu = range->gpu();
        // A chunk that had to be in main memory until now is free to go to a GPU.
        const PlannedChunk old = &job == &next ? chunk : ChunkOf(job, source, index);
        if (chunk.gpu != 0 || old.may_be_on_gpu) chunk.placed_bytes = old.state_bytes();
      }
      if (std::exchange(last_range, range) != range || stripes_.empty() ||
          stripes_.back().may_be_on_gpu() != chunk.may_be_on_gpu) {
        stripes_.emplace_back(StripeOf(range)).chunks = {&chunk, 1};
      } else {
        stripes_.back().chunks = {stripes_.back().chunks.data(), &chunk + 1};
      }
    }
  }

  // The other cuts lie on a fixed grid, so that repeated planning does not fragment the ranges.
  const uint64_t grid_bytes = total_bytes / (kStripesPerDaemon * shards_.size()) + 1;
  uint64_t passed_bytes = 0;
  for (auto stripe = begin(); stripe != end(); ++stripe) {
    const uint64_t cut_bytes = (passed_bytes / grid_bytes + 1) * grid_bytes;
    size_t count = 0;
    while (count < stripe->chunks.size() && passed_bytes < cut_bytes) {
      passed_bytes += stripe->chunks[count++].total_bytes();
    }
    Split(stripe, count);
  }
}

std::vector<Stripes::Iterator> Stripes::InSpreadOrder() {
  std::vector<Iterator> forward(stripes_.size());
  std::iota(forward.begin(), forward.end(), begin());
  const size_t count = forward.size();
  auto stride = static_cast<size_t>(static_cast<double>(count) / std::numbers::phi);
  while (std::gcd(stride, count) > 1) ++stride;
  std::vector<Iterator> order(count);
  for (size_t i = 0; i < count; ++i) order[i] = forward[i * stride % count];
  return order;
}

std::vector<std::vector<PlannedChunk*>> Stripes::ChunksByPrimary() {
  std::vector<std::vector<PlannedChunk*>> chunks(shards_.size());
  for (const Stripe& stripe : stripes_) {
    for (PlannedChunk& chunk : stripe.chunks) chunks[stripe.whole.front()].push_back(&chunk);
  }
  return chunks;
}

void Stripes::Split(Iterator stripe, size_t count) {
  if (count == stripe->chunks.size()) return;
  stripes_.insert(std::next(stripe), *stripe)->chunks = stripe->chunks.subspan(count);
  stripe->chunks = stripe->chunks.first(count);
}

bool Stripes::ChoosePrimaries() {
  std::vector<uint64_t> primary_bytes(shards_.size());
  for (const Stripe& stripe : stripes_) primary_bytes[stripe.whole.front()] += stripe.TotalBytes();
  std::vector<Iterator> order = InSpreadOrder();
  std::erase_if(order, [](Iterator stripe) { return stripe->whole.size() == 1; });
  int passes = 0;
  for (bool has_changed = true; std::exchange(has_changed, false); ++passes) {
    for (const auto stripe : order) {
      const uint64_t bytes = stripe->TotalBytes();
      uint32_t& primary = stripe->whole.front();
      uint32_t& best = *std::ranges::min_element(stripe->whole, {}, [&](uint32_t shard) {
        return std::pair(stripe->Leaves(shard), primary_bytes[shard]);
      });
      const bool is_better = stripe->Leaves(primary) != stripe->Leaves(best) ||
                             primary_bytes[best] + 2 * bytes <= primary_bytes[primary];
      if (!is_better) continue;
      primary_bytes[primary] -= bytes;
      primary_bytes[best] += bytes;
      std::swap(primary, best);
      has_changed = true;
    }
  }
  return passes > 1;
}

std::vector<JobSetup::Shard> Stripes::Shards() const {
  std::vector<JobSetup::Shard> shards = shards_;
  for (size_t i = 0; tier_ == v1::TIER_GPU && i < shards.size(); ++i) {
    shards[i].size.mutable_gpu_bytes()->Resize(endpoints_[i].gpus_size(), 0);
  }
  for (const Stripe& stripe : stripes_) {
    for (const uint32_t shard : stripe.Copies()) {
      for (const PlannedChunk& chunk : stripe.chunks) AddChunk(chunk, shards[shard]);
    }
  }
  return shards;
}

void Stripes::WriteTo(JobSetup& job) const {
  job.shards.clear();
  job.placement.clear_daemons();
  job.placement.clear_ranges();
  std::vector<uint32_t> new_index;
  for (JobSetup::Shard& shard : Shards()) {
    const v1::Endpoint& endpoint = endpoints_[new_index.size()];
    new_index.push_back(job.shards.size());
    if (shard.chunks == 0) continue;
    job.shards.push_back(std::move(shard));
    *job.placement.add_daemons() = endpoint;
  }
  const auto renumber = [&](std::span<const uint32_t> from, auto& to) {
    for (const uint32_t shard : from) to.Add(new_index[shard]);
    std::sort(to.begin(), to.end());
  };
  Range* range = nullptr;
  for (const Stripe& stripe : stripes_) {
    Range roles;
    roles.set_daemon(new_index[stripe.whole.front()]);
    renumber(std::span(stripe.whole).subspan(1), *roles.mutable_backups());
    renumber(stripe.filling, *roles.mutable_filling());
    renumber(stripe.leaving, *roles.mutable_leaving());
    if (range != nullptr && !HaveSameRoles(*range, roles)) range = nullptr;
    for (const PlannedChunk& chunk : stripe.chunks) {
      if (range == nullptr || range->gpu() != chunk.gpu) {
        range = &(*job.placement.add_ranges() = roles);
        range->set_gpu(chunk.gpu);
      }
      range->set_chunks(range->chunks() + 1);
    }
  }
}

}  // namespace zerod::server
