#include "server/coordinator/placement/placement.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "common/status.h"
#include "common/text.h"

namespace zerod::server {
namespace {

absl::Status DoesNotFit(const Footprint& state, std::span<const uint64_t> free_bytes,
                        uint64_t staging_bytes) {
  const uint64_t free = std::accumulate(free_bytes.begin(), free_bytes.end(), uint64_t{0});
  return Fail(absl::StatusCode::kResourceExhausted, "the job needs ",
              FormatBytes(state.memory_bytes), " for its state and ", FormatBytes(staging_bytes),
              " on each daemon for transfers, ", "but ", free_bytes.size(),
              free_bytes.size() == 1 ? " daemon has " : " daemons have ", FormatBytes(free),
              " free; raise --memory, ",
              state.disk_bytes > 0 ? "use fewer trainers"
                                   : "add a daemon, set offload_optimizer.device to \"nvme\"",
              " or delete a job");
}

}  // namespace

Footprint TotalFootprint(const Layout& layout, v1::Tier tier) {
  Footprint total;
  ForEachChunk(layout, tier, [&](const Footprint& size) {
    total += size;
    return true;
  });
  return total;
}

absl::StatusOr<Plan> Place(const Layout& layout, v1::Tier tier,
                           std::span<const uint64_t> free_bytes, uint64_t staging_bytes) {
  const Footprint total = TotalFootprint(layout, tier);
  const uint64_t stripe_bytes =
      Bulk(total) / (kStripesPerDaemon * std::max<size_t>(free_bytes.size(), 1));

  std::vector<Plan::Share> shares(free_bytes.size());
  const auto fits = [&](size_t daemon, uint64_t bytes) {
    return staging_bytes + shares[daemon].size.memory_bytes + bytes <= free_bytes[daemon];
  };
  const auto emptiest = [&](uint64_t bytes) {
    std::optional<size_t> best;
    for (size_t daemon = 0; daemon < shares.size(); ++daemon) {
      if (fits(daemon, bytes) && (!best || Bulk(shares[daemon].size) < Bulk(shares[*best].size))) {
        best = daemon;
      }
    }
    return best;
  };

  Plan plan;
  std::optional<size_t> daemon;
  uint64_t in_stripe = 0;
  const bool placed = ForEachChunk(layout, tier, [&](const Footprint& size) {
    if (!daemon || in_stripe >= stripe_bytes || !fits(*daemon, size.memory_bytes)) {
      daemon = emptiest(size.memory_bytes);
      if (!daemon) return false;
      in_stripe = 0;
      if (plan.ranges.empty() || plan.ranges.back().daemon() != *daemon) {
        plan.ranges.emplace_back().set_daemon(*daemon);
      }
    }
    plan.ranges.back().set_chunks(plan.ranges.back().chunks() + 1);
    in_stripe += Bulk(size);
    shares[*daemon].size += size;
    ++shares[*daemon].chunks;
    return true;
  });
  if (!placed) return DoesNotFit(total, free_bytes, staging_bytes);

  std::vector<uint32_t> index_of(shares.size());
  for (size_t i = 0; i < shares.size(); ++i) {
    shares[i].daemon = i;
    index_of[i] = plan.shares.size();
    if (shares[i].chunks > 0) plan.shares.push_back(shares[i]);
  }
  for (v1::Placement::Range& range : plan.ranges) range.set_daemon(index_of[range.daemon()]);
  return plan;
}

absl::StatusOr<JobSetup> Extend(const JobSetup& job, const v1::Amend& amend, const Layout& layout,
                                std::span<const uint64_t> free_bytes) {
  ZEROD_ASSIGN_OR_RETURN(const ChunkOwners owners, ChunkOwners::Create(job.layout, job.placement));
  JobSetup next = job;
  next.spec = amend.spec();
  next.layout = layout;
  next.placement.clear_ranges();
  const auto footprint = [&](const TensorLayout& tensor, int64_t chunk) {
    return ChunkFootprint(tensor, tensor.ChunkElements(chunk), job.tier);
  };
  const auto resize = [&](size_t shard, const Footprint& now, const Footprint& was) {
    v1::ShardSize& size = next.shards[shard].size;
    size.set_memory_bytes(size.memory_bytes() + now.memory_bytes - was.memory_bytes);
    size.set_disk_bytes(size.disk_bytes() + now.disk_bytes - was.disk_bytes);
  };
  // Calls visit(a chunk's footprint, the shard that has it if any, its footprint there).
  const auto for_each_chunk = [&](const auto& visit) {
    for (int id = 0; id < amend.sources_size(); ++id) {
      const TensorLayout& tensor = layout.tensors()[id];
      for (int64_t chunk = 0; chunk < tensor.chunks(); ++chunk) {
        if (amend.sources(id) < 0) {
          visit(footprint(tensor, chunk), std::optional<size_t>(), Footprint());
          continue;
        }
        const TensorLayout& old = job.layout.tensors()[amend.sources(id)];
        visit(footprint(tensor, chunk), owners.Of(old.first_chunk() + chunk),
              footprint(old, chunk));
      }
    }
  };

  const size_t shards = next.shards.size();
  for (size_t i = 0; i < shards; ++i) {
    resize(i, {TensorRecordsBytes(layout.names())}, {TensorRecordsBytes(job.layout.names())});
  }
  uint64_t new_bytes = 0;
  for_each_chunk([&](const Footprint& now, std::optional<size_t> shard, const Footprint& was) {
    shard ? resize(*shard, now, was) : void(new_bytes += Bulk(now));
  });

  const auto fits = [&](size_t i, uint64_t more) {
    return next.shards[i].size.memory_bytes() + more <=
           job.shards[i].size.memory_bytes() + free_bytes[i];
  };
  const auto load = [&](size_t i, uint64_t more) {
    const v1::ShardSize& size = next.shards[i].size;
    return std::pair(!fits(i, more), size.memory_bytes() + size.disk_bytes());
  };
  std::optional<size_t> taker;
  uint64_t in_stripe = 0;
  for_each_chunk([&](const Footprint& now, std::optional<size_t> shard, const Footprint&) {
    if (!shard) {
      if (!taker || in_stripe >= new_bytes / (kStripesPerDaemon * shards) ||
          !fits(*taker, now.memory_bytes)) {
        taker = in_stripe = 0;
        for (size_t i = 1; i < shards; ++i) {
          if (load(i, now.memory_bytes) < load(*taker, now.memory_bytes)) taker = i;
        }
      }
      shard = taker;
      in_stripe += Bulk(now);
      resize(*shard, now, {});
      ++next.shards[*shard].chunks;
    }
    auto& ranges = *next.placement.mutable_ranges();
    if (ranges.empty() || ranges.rbegin()->daemon() != *shard) ranges.Add()->set_daemon(*shard);
    ranges.rbegin()->set_chunks(ranges.rbegin()->chunks() + 1);
  });

  for (size_t i = 0; i < shards; ++i) {
    if (fits(i, 0)) continue;
    return Fail(
        absl::StatusCode::kResourceExhausted, "the changed job needs ",
        FormatBytes(next.shards[i].size.memory_bytes() - job.shards[i].size.memory_bytes()),
        " more on ", job.DaemonName(i), ", which has ", FormatBytes(free_bytes[i]),
        " free; delete another job, or undo the change, save, and resume with more --memory");
  }
  return next;
}

}  // namespace zerod::server
