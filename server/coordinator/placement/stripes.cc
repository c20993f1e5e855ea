#include "server/coordinator/placement/stripes.h"

#include <algorithm>
#include <numbers>
#include <numeric>

#include "server/coordinator/placement/placement.h"

namespace zerod::server {

bool Stripe::IsOn(uint32_t shard) const {
  return std::ranges::count(whole, shard) + std::ranges::count(filling, shard) > 0;
}

bool Stripe::Leaves(uint32_t shard) const { return std::ranges::count(leaving, shard) > 0; }

std::vector<uint32_t> Stripe::Staying() const {
  std::vector<uint32_t> shards = whole;
  shards.insert(shards.end(), filling.begin(), filling.end());
  std::erase_if(shards, [&](uint32_t shard) { return Leaves(shard); });
  return shards;
}

RangeIndex::RangeIndex(const v1::Placement& placement) : placement_(placement) {
  int64_t end = 0;
  ends_.reserve(placement.ranges_size());
  for (const v1::Placement::Range& range : placement.ranges()) {
    ends_.push_back(end += static_cast<int64_t>(range.chunks()));
  }
}

const v1::Placement::Range* RangeIndex::Find(int64_t chunk) const {
  const auto index = static_cast<int>(std::ranges::upper_bound(ends_, chunk) - ends_.begin());
  return index < placement_.ranges_size() ? &placement_.ranges(index) : nullptr;
}

std::vector<Stripe> CutStripes(
    const Layout& layout, v1::Tier tier, size_t daemons,
    absl::FunctionRef<const v1::Placement::Range*(uint32_t tensor, int64_t index)> range_of) {
  const uint64_t total = Bulk(TotalFootprint(layout, tier));
  // Cuts lie on a fixed grid, so that planning again and again does not splinter the ranges.
  const uint64_t grid_bytes = total / (kStripesPerDaemon * daemons) + 1;
  std::vector<Stripe> stripes;
  std::pair<const v1::Placement::Range*, uint64_t> last;
  uint64_t passed_bytes = 0;
  for (uint32_t id = 0; id < layout.tensors().size(); ++id) {
    const TensorLayout& tensor = layout.tensors()[id];
    for (int64_t index = 0; index < tensor.chunks(); ++index) {
      const v1::Placement::Range* const range = range_of(id, index);
      const std::pair place(range, passed_bytes / grid_bytes);
      if (std::exchange(last, place) != place || stripes.empty()) {
        Stripe& stripe = stripes.emplace_back();
        if (range != nullptr) {
          stripe.whole = {range->daemon()};
          stripe.whole.insert(stripe.whole.end(), range->backups().begin(), range->backups().end());
          stripe.filling.assign(range->filling().begin(), range->filling().end());
          stripe.leaving.assign(range->leaving().begin(), range->leaving().end());
        }
      }
      const Footprint size = ChunkFootprint(tensor, tensor.ChunkElements(index), tier);
      ++stripes.back().chunks;
      stripes.back().size += size;
      passed_bytes += Bulk(size);
    }
  }
  return stripes;
}

std::vector<Stripe> CutStripes(const JobSetup& job, size_t daemons) {
  const RangeIndex ranges(job.placement);
  return CutStripes(job.layout, job.tier, daemons, [&](uint32_t tensor, int64_t index) {
    return ranges.Find(job.layout.tensors()[tensor].first_chunk() + index);
  });
}

std::vector<size_t> SpreadOrder(size_t count) {
  auto stride = static_cast<size_t>(static_cast<double>(count) / std::numbers::phi);
  while (std::gcd(stride, count) > 1) ++stride;
  std::vector<size_t> order(count);
  for (size_t i = 0; i < count; ++i) order[i] = i * stride % count;
  return order;
}

void ChoosePrimaries(std::vector<Stripe>& stripes, size_t shards) {
  std::vector<uint64_t> load(shards);
  for (const Stripe& stripe : stripes) load[stripe.whole.front()] += Bulk(stripe.size);
  const std::vector<size_t> order = SpreadOrder(stripes.size());
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (const size_t index : order) {
      Stripe& stripe = stripes[index];
      const uint64_t bulk = Bulk(stripe.size);
      uint32_t& primary = stripe.whole.front();
      uint32_t& best = *std::ranges::min_element(stripe.whole, {}, [&](uint32_t shard) {
        return std::pair(stripe.Leaves(shard), load[shard]);
      });
      const bool is_better =
          stripe.Leaves(primary) != stripe.Leaves(best) || load[best] + 2 * bulk <= load[primary];
      if (!is_better) continue;
      load[primary] -= bulk;
      load[best] += bulk;
      std::swap(primary, best);
      has_changed = true;
    }
  }
}

void JoinStripes(const std::vector<Stripe>& stripes, JobSetup& job) {
  const std::vector<JobSetup::Shard> shards = std::exchange(job.shards, {});
  const auto endpoints = std::exchange(*job.placement.mutable_daemons(), {});
  std::vector<uint32_t> index(shards.size());
  for (uint32_t shard = 0; shard < shards.size(); ++shard) {
    uint64_t chunks = 0;
    for (const Stripe& stripe : stripes) chunks += stripe.IsOn(shard) ? stripe.chunks : 0;
    if (chunks == 0) continue;
    index[shard] = job.shards.size();
    job.shards.emplace_back(shards[shard]).chunks = chunks;
    *job.placement.add_daemons() = endpoints[static_cast<int>(shard)];
  }
  const auto renumber = [&](std::span<const uint32_t> from, auto& to) {
    for (const uint32_t shard : from) to.Add(index[shard]);
    std::sort(to.begin(), to.end());
  };
  auto& ranges = *job.placement.mutable_ranges();
  ranges.Clear();
  std::string last;
  for (const Stripe& stripe : stripes) {
    v1::Placement::Range range;
    range.set_daemon(index[stripe.whole.front()]);
    renumber(std::span(stripe.whole).subspan(1), *range.mutable_backups());
    renumber(stripe.filling, *range.mutable_filling());
    renumber(stripe.leaving, *range.mutable_leaving());
    const std::string roles = range.SerializeAsString();
    if (std::exchange(last, roles) != roles || ranges.empty()) *ranges.Add() = std::move(range);
    ranges.rbegin()->set_chunks(ranges.rbegin()->chunks() + stripe.chunks);
  }
}

}  // namespace zerod::server
