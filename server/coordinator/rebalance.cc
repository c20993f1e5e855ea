#include "server/coordinator/rebalance.h"

#include <algorithm>
#include <optional>

#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/placement.h"

namespace zerod::server {
namespace {

struct Site {
  JobSetup::Shard shard;
  v1::Endpoint endpoint;
  uint64_t free_bytes = 0;
  bool is_draining = false;
  bool takes = false;
  uint64_t bulk = 0;
  // It gives this share of its bulk, in stripes that are spread over the model.
  double giving = 0;
  double owed = 0;
  std::optional<size_t> taker;  // of the stripe under way
  uint64_t in_stripe = 0;
};

// The job's daemons, and then the others.
std::vector<Site> SitesOf(const JobSetup& job, std::span<const Offer> offers,
                          uint64_t staging_bytes) {
  std::vector<Site> sites;
  sites.reserve(job.shards.size() + offers.size());
  for (int i = 0; i < job.placement.daemons_size(); ++i) {
    sites.push_back({job.shards[i], job.placement.daemons(i)});
  }
  for (const Offer& offer : offers) {
    const auto known = std::ranges::find_if(
        sites, [&](const Site& site) { return site.shard.daemon == offer.daemon; });
    // Besides, a daemon needs room for the lanes that bring the chunks, and for a second overhead.
    const uint64_t kept_bytes = offer.overhead_bytes + (known == sites.end() ? staging_bytes : 0);
    const uint64_t free_bytes = offer.free_bytes - std::min(offer.free_bytes, kept_bytes);
    if (known != sites.end()) {
      known->free_bytes = free_bytes;
      known->is_draining = offer.is_draining;
    } else if (!offer.is_draining && free_bytes > 0) {
      sites.push_back({{.daemon = offer.daemon, .checkpoint_roots = offer.checkpoint_roots},
                       offer.endpoint,
                       free_bytes});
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

// Who takes the donor's next chunk, if it is to go and anyone has room.
std::optional<size_t> TakerOf(Site& donor, const Footprint& size, const std::vector<Site>& sites,
                              uint64_t stripe_bytes) {
  const auto fits = [&](size_t i) { return sites[i].free_bytes >= size.memory_bytes; };
  const auto bulk = static_cast<double>(Bulk(size));
  donor.owed += donor.giving * bulk;
  const double due = std::max(bulk / 2, donor.taker ? 0 : static_cast<double>(stripe_bytes));
  if (!donor.is_draining && donor.owed < due) return donor.taker = std::nullopt;
  if (!donor.taker || !fits(*donor.taker) || donor.in_stripe >= stripe_bytes) {
    donor.taker.reset();
    donor.in_stripe = 0;
    for (size_t i = 0; i < sites.size(); ++i) {
      if (!sites[i].takes || !fits(i)) continue;
      if (!donor.taker || sites[i].bulk < sites[*donor.taker].bulk) donor.taker = i;
    }
  }
  if (donor.taker) donor.owed -= bulk;
  donor.in_stripe += Bulk(size);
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
  for (v1::Placement::Run& run : *job.placement.mutable_runs()) run.set_daemon(index[run.daemon()]);
}

}  // namespace

absl::StatusOr<Relocation> Rebalance(const JobSetup& job, std::span<const Offer> offers,
                                     uint64_t staging_bytes) {
  std::vector<Site> sites = SitesOf(job, offers, staging_bytes);
  const bool drains = std::ranges::any_of(sites, &Site::is_draining);
  if (!drains && (sites.size() == job.shards.size() || job.tier == v1::TIER_GPU)) {
    return Relocation{};
  }
  ZEROD_ASSIGN_OR_RETURN(const ChunkOwners owners, ChunkOwners::Create(job.layout, job.placement));
  int64_t number = 0;
  uint64_t total = 0;
  ForEachChunk(job.layout, job.tier, [&](const Footprint& size) {
    sites[owners.Of(number++)].bulk += Bulk(size);
    total += Bulk(size);
    return true;
  });
  for (size_t i = 0; i < sites.size(); ++i) {
    Site& site = sites[i];
    site.takes = drains ? !site.is_draining : i >= job.shards.size();
    const uint64_t excess = site.bulk - std::min(site.bulk, total / sites.size());
    if (!drains && excess > 0) site.giving = static_cast<double>(excess) / site.bulk;
  }

  Relocation relocation{job};
  auto& runs = *relocation.next.placement.mutable_runs();
  runs.Clear();
  const uint64_t stripe_bytes = total / (kStripesPerDaemon * sites.size());
  number = 0;
  const bool placed = ForEachChunk(job.layout, job.tier, [&](const Footprint& size) {
    uint32_t daemon = owners.Of(number);
    uint32_t gpu = owners.GpuOf(number++);
    Site& donor = sites[daemon];
    if (const std::optional<size_t> taker = TakerOf(donor, size, sites, stripe_bytes)) {
      Resize(donor, size, -1);
      Resize(sites[*taker], size, 1);
      sites[*taker].free_bytes -= size.memory_bytes;
      relocation.changed.insert({donor.shard.daemon, sites[*taker].shard.daemon});
      daemon = *taker;
      gpu = 0;
    } else if (donor.is_draining) {
      return false;
    }
    if (runs.empty() || runs.rbegin()->daemon() != daemon || runs.rbegin()->gpu() != gpu) {
      runs.Add()->set_daemon(daemon);
      runs.rbegin()->set_gpu(gpu);
    }
    runs.rbegin()->set_chunks(runs.rbegin()->chunks() + 1);
    return true;
  });
  if (!placed) {
    const Site& stuck = sites[owners.Of(number - 1)];
    return Fail(absl::StatusCode::kResourceExhausted, "no daemon has room for ",
                FormatBytes(stuck.bulk), " of job '", job.name,
                "'; add one, with the job's --nvme-dir and --checkpoint-root if it needs them");
  }
  Settle(sites, relocation.next);
  return relocation;
}

}  // namespace zerod::server
