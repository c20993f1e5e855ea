#include "server/coordinator/rebalance.h"

#include <algorithm>
#include <optional>

#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/placement.h"

namespace zerod::server {
namespace {

struct Host {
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
std::vector<Host> HostsOf(const JobSetup& job, std::span<const Offer> offers,
                          uint64_t staging_bytes) {
  std::vector<Host> hosts;
  hosts.reserve(job.shards.size() + offers.size());
  for (int i = 0; i < job.placement.daemons_size(); ++i) {
    hosts.push_back({job.shards[i], job.placement.daemons(i)});
  }
  for (const Offer& offer : offers) {
    const auto known = std::ranges::find_if(
        hosts, [&](const Host& host) { return host.shard.daemon == offer.daemon; });
    // Besides, a daemon needs room for the lanes that bring the chunks, and for a second overhead.
    const uint64_t kept_bytes = offer.overhead_bytes + (known == hosts.end() ? staging_bytes : 0);
    const uint64_t free_bytes = offer.free_bytes - std::min(offer.free_bytes, kept_bytes);
    if (known != hosts.end()) {
      known->free_bytes = free_bytes;
      known->is_draining = offer.is_draining;
    } else if (!offer.is_draining && free_bytes > 0) {
      hosts.push_back({{.daemon = offer.daemon, .checkpoint_roots = offer.checkpoint_roots},
                       offer.endpoint,
                       free_bytes});
      hosts.back().shard.size.set_memory_bytes(offer.overhead_bytes);
    }
  }
  return hosts;
}

void Resize(Host& host, const Footprint& size, int sign) {
  v1::ShardSize& total = host.shard.size;
  total.set_memory_bytes(total.memory_bytes() + sign * size.memory_bytes);
  total.set_disk_bytes(total.disk_bytes() + sign * size.disk_bytes);
  host.shard.chunks += sign;
  host.bulk += sign * Bulk(size);
}

// Who takes the donor's next chunk, if it is to go and anyone has room.
std::optional<size_t> TakerOf(Host& donor, const Footprint& size, const std::vector<Host>& hosts,
                              uint64_t stripe_bytes) {
  const auto fits = [&](size_t i) { return hosts[i].free_bytes >= size.memory_bytes; };
  const auto bulk = static_cast<double>(Bulk(size));
  donor.owed += donor.giving * bulk;
  const double due = std::max(bulk / 2, donor.taker ? 0 : static_cast<double>(stripe_bytes));
  if (!donor.is_draining && donor.owed < due) return donor.taker = std::nullopt;
  if (!donor.taker || !fits(*donor.taker) || donor.in_stripe >= stripe_bytes) {
    donor.taker.reset();
    donor.in_stripe = 0;
    for (size_t i = 0; i < hosts.size(); ++i) {
      if (!hosts[i].takes || !fits(i)) continue;
      if (!donor.taker || hosts[i].bulk < hosts[*donor.taker].bulk) donor.taker = i;
    }
  }
  if (donor.taker) donor.owed -= bulk;
  donor.in_stripe += Bulk(size);
  return donor.taker;
}

// Leaves out the hosts that have no chunk.
void Settle(const std::vector<Host>& hosts, JobSetup& job) {
  std::vector<uint32_t> index(hosts.size());
  job.shards.clear();
  job.placement.clear_daemons();
  for (size_t i = 0; i < hosts.size(); ++i) {
    if (hosts[i].shard.chunks == 0) continue;
    index[i] = job.shards.size();
    job.shards.push_back(hosts[i].shard);
    *job.placement.add_daemons() = hosts[i].endpoint;
  }
  for (v1::Placement::Run& run : *job.placement.mutable_runs()) run.set_daemon(index[run.daemon()]);
}

}  // namespace

absl::StatusOr<Relocation> Rebalance(const JobSetup& job, std::span<const Offer> offers,
                                     uint64_t staging_bytes) {
  std::vector<Host> hosts = HostsOf(job, offers, staging_bytes);
  const bool drains = std::ranges::any_of(hosts, &Host::is_draining);
  if (!drains && (hosts.size() == job.shards.size() || job.tier == v1::TIER_GPU)) {
    return Relocation{};
  }
  ZEROD_ASSIGN_OR_RETURN(const ChunkOwners owners, ChunkOwners::Create(job.layout, job.placement));
  int64_t number = 0;
  uint64_t total = 0;
  ForEachChunk(job.layout, job.tier, [&](const Footprint& size) {
    hosts[owners.Of(number++)].bulk += Bulk(size);
    total += Bulk(size);
    return true;
  });
  for (size_t i = 0; i < hosts.size(); ++i) {
    Host& host = hosts[i];
    host.takes = drains ? !host.is_draining : i >= job.shards.size();
    const uint64_t excess = host.bulk - std::min(host.bulk, total / hosts.size());
    if (!drains && excess > 0) host.giving = static_cast<double>(excess) / host.bulk;
  }

  Relocation relocation{job};
  auto& runs = *relocation.next.placement.mutable_runs();
  runs.Clear();
  const uint64_t stripe_bytes = total / (kStripesPerDaemon * hosts.size());
  number = 0;
  const bool placed = ForEachChunk(job.layout, job.tier, [&](const Footprint& size) {
    uint32_t daemon = owners.Of(number);
    uint32_t gpu = owners.GpuOf(number++);
    Host& donor = hosts[daemon];
    if (const std::optional<size_t> taker = TakerOf(donor, size, hosts, stripe_bytes)) {
      Resize(donor, size, -1);
      Resize(hosts[*taker], size, 1);
      hosts[*taker].free_bytes -= size.memory_bytes;
      relocation.changed.insert({donor.shard.daemon, hosts[*taker].shard.daemon});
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
    const Host& stuck = hosts[owners.Of(number - 1)];
    return Fail(absl::StatusCode::kResourceExhausted, "no daemon has room for ",
                FormatBytes(stuck.bulk), " of job '", job.name,
                "'; add one, with the job's --nvme-dir and --checkpoint-root if it needs them");
  }
  Settle(hosts, relocation.next);
  return relocation;
}

}  // namespace zerod::server
