#include "server/coordinator/placement/rebalance.h"

#include <algorithm>
#include <optional>

#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/placement/gpu_limits.h"
#include "server/coordinator/placement/gpu_placement.h"
#include "server/coordinator/placement/placement.h"

namespace zerod::server {
namespace {

// A chunk that is to be placed.
struct Need {
  Footprint size;
  bool may_be_on_gpu = false;
  bool is_on_gpu = false;
};

// Stops when `visit`, which also gets the chunk's shard, returns false, and then returns false.
template <typename Visit>
bool ForEachNeed(const JobSetup& job, const ChunkOwners& owners, const Visit& visit) {
  for (const TensorLayout& tensor : job.layout.tensors()) {
    for (int64_t chunk = 0; chunk < tensor.chunks(); ++chunk) {
      const int64_t number = tensor.first_chunk() + chunk;
      const Need need{ChunkFootprint(tensor, tensor.ChunkElements(chunk), job.tier),
                      MayBeOnGpu(job, tensor), owners.GpuOf(number) != 0};
      if (!visit(need, owners.Of(number))) return false;
    }
  }
  return true;
}

struct Site {
  bool FitsOnGpus(const Need& need) const {
    return need.may_be_on_gpu && gpu_free_bytes >= need.size.memory_bytes &&
           free_bytes >= kChunkRecordBytes;
  }
  bool Fits(const Need& need) const {
    return FitsOnGpus(need) || (!needs_gpus && free_bytes >= need.size.memory_bytes);
  }
  void Claim(const Need& need) {
    const bool on_gpus = FitsOnGpus(need);
    if (on_gpus) gpu_free_bytes -= need.size.memory_bytes;
    free_bytes -= on_gpus ? kChunkRecordBytes : need.size.memory_bytes;
  }

  JobSetup::Shard shard;  // WithoutGpus
  v1::Endpoint endpoint;
  uint64_t free_bytes = 0;
  uint64_t gpu_free_bytes = 0;
  bool is_draining = false;
  bool takes = false;
  bool needs_gpus = false;  // it takes nothing into main memory
  uint64_t bulk = 0;
  uint64_t gpu_bulk = 0;  // the part of it that is on GPUs
  // It gives these shares of its bulk off and on GPUs, in stripes that are spread over the model.
  double giving = 0;
  double giving_from_gpus = 0;
  double owed = 0;
  std::optional<size_t> taker;  // of the stripe under way
  uint64_t in_stripe = 0;
};

// The job's daemons, and then the others.
std::vector<Site> SitesOf(const JobSetup& job, std::span<const Candidate> offers,
                          uint64_t staging_bytes, bool needs_gpus) {
  std::vector<Site> sites;
  sites.reserve(job.shards.size() + offers.size());
  for (int i = 0; i < job.placement.daemons_size(); ++i) {
    sites.push_back({WithoutGpus(job.shards[i]), job.placement.daemons(i)});
  }
  for (const Candidate& offer : offers) {
    const auto known = std::ranges::find_if(
        sites, [&](const Site& site) { return site.shard.daemon == offer.daemon; });
    // Besides, a daemon needs room for the lanes that bring the chunks, and for a second overhead.
    const uint64_t kept_bytes = offer.overhead_bytes + (known == sites.end() ? staging_bytes : 0);
    const uint64_t free_bytes = offer.free_bytes - std::min(offer.free_bytes, kept_bytes);
    const uint64_t gpu_free_bytes = GpuCapacity(offer.gpu_bytes);
    if (known != sites.end()) {
      known->free_bytes = free_bytes;
      known->gpu_free_bytes = gpu_free_bytes;
      known->is_draining = offer.is_draining;
    } else if (!offer.is_draining && free_bytes > 0 && (!needs_gpus || gpu_free_bytes > 0)) {
      sites.push_back(
          {.shard = {.daemon = offer.daemon, .checkpoint_roots = offer.checkpoint_roots},
           .endpoint = offer.endpoint,
           .free_bytes = free_bytes,
           .gpu_free_bytes = gpu_free_bytes,
           .needs_gpus = needs_gpus});
      sites.back().shard.size.set_memory_bytes(offer.overhead_bytes);
    }
  }
  return sites;
}

void Resize(Site& site, const Footprint& size, int sign) {
  v1::ShardSize& total = site.shard.size;
  total.set_memory_bytes(total.memory_bytes() + sign * size.memory_bytes);
  total.set_disk_bytes(total.disk_bytes() + sign * size.disk_bytes);
  site.shard.chunks += sign;
  site.bulk += sign * Bulk(size);
}

// Sets what each site gives to those that join: all beyond the `even` bulk.
void GiveExcess(std::vector<Site>& sites, uint64_t even) {
  for (Site& site : sites) {
    if (site.bulk > even) site.giving = static_cast<double>(site.bulk - even) / site.bulk;
  }
}

// The same for a gpu-tier job. What has overflowed goes first and whatever the shares, since it
// gains most.
void GiveToGpus(std::vector<Site>& sites, uint64_t even) {
  const auto excess = [&](const Site& site) {
    return site.gpu_bulk - std::min(site.gpu_bulk, even);
  };
  uint64_t room = 0;
  uint64_t overflow = 0;
  uint64_t all_excess = 0;
  for (const Site& site : sites) {
    if (site.takes) room += site.gpu_free_bytes;
    overflow += site.bulk - site.gpu_bulk;
    all_excess += excess(site);
  }
  const auto share = [](uint64_t part, uint64_t whole) {
    return part >= whole ? 1 : static_cast<double>(part) / static_cast<double>(whole);
  };
  const uint64_t room_left = room - std::min(room, overflow);
  for (Site& site : sites) {
    site.giving = share(room, overflow);
    site.giving_from_gpus = share(room_left, all_excess) * share(excess(site), site.gpu_bulk);
  }
}

// Who takes the donor's next chunk, if it is to go and anyone has room.
std::optional<size_t> TakerOf(Site& donor, const Need& need, const std::vector<Site>& sites,
                              uint64_t stripe_bytes) {
  const auto bulk = static_cast<double>(Bulk(need.size));
  const double giving = need.is_on_gpu ? donor.giving_from_gpus : donor.giving;
  donor.owed += giving * bulk;
  const double due = std::max(bulk / 2, donor.taker ? 0 : static_cast<double>(stripe_bytes));
  if (!donor.is_draining && giving < 1 && donor.owed < due) return donor.taker = std::nullopt;
  const auto cost = [&](size_t i) { return std::pair(!sites[i].FitsOnGpus(need), sites[i].bulk); };
  const auto goes_on = [&](const Site& taker) {
    const auto has_gpu_room = [&](const Site& site) { return site.takes && site.FitsOnGpus(need); };
    return donor.in_stripe < stripe_bytes && taker.Fits(need) &&
           (taker.FitsOnGpus(need) || std::ranges::none_of(sites, has_gpu_room));
  };
  if (!donor.taker || !goes_on(sites[*donor.taker])) {
    donor.taker.reset();
    donor.in_stripe = 0;
    for (size_t i = 0; i < sites.size(); ++i) {
      if (!sites[i].takes || !sites[i].Fits(need)) continue;
      if (!donor.taker || cost(i) < cost(*donor.taker)) donor.taker = i;
    }
  }
  if (donor.taker) donor.owed -= bulk;
  donor.in_stripe += Bulk(need.size);
  return donor.taker;
}

// Leaves out the sites that have no chunk.
void Settle(const std::vector<Site>& sites, JobSetup& job) {
  std::vector<uint32_t> index(sites.size());
  job.shards.clear();
  job.placement.clear_daemons();
  for (size_t i = 0; i < sites.size(); ++i) {
    if (sites[i].shard.chunks == 0) continue;
    index[i] = job.shards.size();
    job.shards.push_back(sites[i].shard);
    *job.placement.add_daemons() = sites[i].endpoint;
  }
  for (v1::Placement::Range& range : *job.placement.mutable_ranges())
    range.set_daemon(index[range.daemon()]);
}

}  // namespace

absl::StatusOr<Relocation> Rebalance(const JobSetup& job, std::span<const Candidate> offers,
                                     uint64_t staging_bytes) {
  const bool drains = std::ranges::any_of(offers, [&](const Candidate& offer) {
    return offer.is_draining &&
           std::ranges::count(job.shards, offer.daemon, &JobSetup::Shard::daemon) > 0;
  });
  const bool needs_gpus = job.tier == v1::TIER_GPU && !drains;
  std::vector<Site> sites = SitesOf(job, offers, staging_bytes, needs_gpus);
  if (!drains && sites.size() == job.shards.size()) return Relocation{};
  ZEROD_ASSIGN_OR_RETURN(const ChunkOwners owners, ChunkOwners::Create(job.layout, job.placement));
  // A daemon that joins a gpu-tier job is of no use to the chunks that must be in main memory.
  const auto may_move = [&](const Need& need) { return need.may_be_on_gpu || !needs_gpus; };
  uint64_t total = 0;
  ForEachNeed(job, owners, [&](const Need& need, uint32_t daemon) {
    if (!may_move(need)) return true;
    sites[daemon].bulk += Bulk(need.size);
    if (need.is_on_gpu) sites[daemon].gpu_bulk += Bulk(need.size);
    total += Bulk(need.size);
    return true;
  });
  for (size_t i = 0; i < sites.size(); ++i) {
    sites[i].takes = drains ? !sites[i].is_draining : i >= job.shards.size();
  }
  if (!drains) (needs_gpus ? GiveToGpus : GiveExcess)(sites, total / sites.size());

  Relocation relocation{job};
  auto& ranges = *relocation.next.placement.mutable_ranges();
  ranges.Clear();
  const uint64_t stripe_bytes = total / (kStripesPerDaemon * sites.size());
  uint32_t last_donor = 0;
  const bool placed = ForEachNeed(job, owners, [&](const Need& need, uint32_t daemon) {
    Site& donor = sites[last_donor = daemon];
    if (const std::optional<size_t> taker =
            may_move(need) ? TakerOf(donor, need, sites, stripe_bytes) : std::nullopt) {
      Resize(donor, need.size, -1);
      Resize(sites[*taker], need.size, 1);
      sites[*taker].Claim(need);
      relocation.changed.insert({donor.shard.daemon, sites[*taker].shard.daemon});
      daemon = *taker;
    } else if (donor.is_draining) {
      return false;
    }
    if (ranges.empty() || ranges.rbegin()->daemon() != daemon) ranges.Add()->set_daemon(daemon);
    ranges.rbegin()->set_chunks(ranges.rbegin()->chunks() + 1);
    return true;
  });
  if (!placed) {
    const Site& stuck = sites[last_donor];
    return Fail(absl::StatusCode::kResourceExhausted, "no daemon has room for ",
                FormatBytes(stuck.bulk), " of job '", job.name,
                "'; add one, with the job's --nvme-dir and --checkpoint-root if it needs them");
  }
  Settle(sites, relocation.next);
  SpreadMoved(job, offers, relocation.next);
  return relocation;
}

}  // namespace zerod::server
