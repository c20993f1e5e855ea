#include "server/coordinator/placement/plan_builder.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/placement/gpu_assignment.h"
#include "server/coordinator/placement/gpu_limits.h"

namespace zerod::server {

bool PlanBuilder::Daemon::FitsOnGpus(const PlannedChunk& chunk) const {
  return chunk.may_be_on_gpu && chunk.gpu_bytes() <= gpu_free_bytes && Fits(chunk);
}

bool PlanBuilder::Daemon::Fits(const PlannedChunk& chunk) const {
  return MemoryFor(chunk) <= free_bytes;
}

int64_t PlanBuilder::Daemon::MemoryFor(const PlannedChunk& chunk) const {
  const uint64_t spared = chunk.may_be_on_gpu ? std::min(chunk.state_bytes(), gpu_free_bytes) : 0;
  return static_cast<int64_t>(chunk.memory_bytes - spared);
}

void PlanBuilder::Daemon::Claim(const PlannedChunk& chunk) {
  free_bytes -= MemoryFor(chunk);
  if (chunk.may_be_on_gpu) gpu_free_bytes -= std::min(gpu_free_bytes, chunk.gpu_bytes());
}

PlanBuilder::PlanBuilder(const JobSetup& job, std::span<const Candidate> candidates,
                         uint64_t staging_bytes, Preference preference)
    : job_(job), preference_(preference), stripes_(job, candidates) {
  for (const JobSetup::Shard& shard : stripes_.empty_shards()) {
    const auto found = std::ranges::find(candidates, shard.daemon, &Candidate::daemon);
    const Candidate candidate = found == candidates.end() ? Candidate() : *found;
    const size_t index = daemons_.size();
    Daemon& daemon = daemons_.emplace_back();
    daemon.is_new = index >= job.shards.size();
    daemon.is_draining = candidate.is_draining;
    const uint64_t usable_bytes =
        candidate.free_bytes - std::min(candidate.free_bytes, daemon.is_new ? staging_bytes : 0);
    daemon.max_bytes = usable_bytes + (daemon.is_new ? 0 : job.shards[index].size.memory_bytes());
    // While a shard changes, its daemon has both the old and the new shard's overhead.
    daemon.free_bytes = static_cast<int64_t>(usable_bytes - candidate.overhead_bytes);
    daemon.gpu_free_bytes = GpuCapacity(candidate.gpu_bytes);
    daemon.max_gpu_bytes =
        daemon.is_new ? candidate.gpu_bytes : MaxGpuBytes(job, index, candidate.gpu_bytes);
  }
}

void PlanBuilder::Amend(const JobSetup& next, std::span<const int32_t> sources,
                        bool obeys_allowances) {
  stripes_.Amend(job_, next, sources);
  // Sizes have changed, so each shard starts from nothing and claims room for its chunks again.
  for (uint32_t shard = 0; shard < daemons_.size(); ++shard) {
    Daemon& daemon = daemons_[shard];
    const uint64_t overhead_bytes = stripes_.empty_shards()[shard].size.memory_bytes();
    daemon.free_bytes = static_cast<int64_t>(daemon.max_bytes - overhead_bytes);
    daemon.gpu_free_bytes =
        std::max(GpuCapacity(daemon.max_gpu_bytes), job_.shards[shard].spared_bytes);
    if (obeys_allowances) daemon.gpu_allowance_bytes = AllowancesOf(next, shard);
    changed_.insert(shard);
  }
  for (const Stripe& stripe : stripes_) {
    for (const uint32_t shard : stripe.Copies()) {
      for (PlannedChunk chunk : stripe.chunks) {
        chunk.may_be_on_gpu &= chunk.gpu != 0 || !chunk.placed_bytes;  // overflow stays where it is
        daemons_[shard].Claim(chunk);
      }
    }
  }
}

std::optional<PlanBuilder::Shortfall> PlanBuilder::PlaceNew(uint32_t copies) {
  CountLoads();
  // Chunks that may be on a GPU go first, before the others fill those daemons' main memory.
  for (const bool may_be_on_gpu : {true, false}) {
    for (auto stripe = stripes_.begin(); stripe != stripes_.end(); ++stripe) {
      if (!stripe->is_new || stripe->may_be_on_gpu() != may_be_on_gpu) continue;
      while (stripe->whole.size() < copies) {
        if (AddCopy(stripe, std::nullopt)) continue;
        // What fits nowhere is placed all the same, so that the shortfall can be measured.
        AddCopy(stripe, std::nullopt, [](uint32_t, const PlannedChunk&) { return true; });
      }
    }
  }
  ChoosePrimariesAndGpus();
  const std::vector<JobSetup::Shard> shards = stripes_.Shards();
  for (const uint32_t shard : changed_) {
    const uint64_t bytes = shards[shard].size.memory_bytes();
    if (bytes <= daemons_[shard].max_bytes) continue;
    const uint64_t old_bytes = daemons_[shard].is_new ? 0 : job_.shards[shard].size.memory_bytes();
    return Shortfall{shard, bytes - old_bytes};
  }
  return std::nullopt;
}

absl::StatusOr<Relocation> PlanBuilder::NextMove() {
  DropLeaving();
  CountLoads();
  if (changed_.empty()) AddMissing();
  if (changed_.empty()) ZEROD_RETURN_IF_ERROR(Drain());
  if (changed_.empty()) {
    MoveOverflow();
    EvenOut();
  }
  ChoosePrimariesAndGpus();
  Relocation plan{.changes_roles = changes_roles_};
  for (const uint32_t shard : changed_) plan.changed.insert(stripes_.empty_shards()[shard].daemon);
  if (!plan.IsEmpty()) WriteTo(plan.next = job_);
  return plan;
}

void PlanBuilder::DropLeaving() {
  for (Stripe& stripe : stripes_) {
    for (const uint32_t shard : std::exchange(stripe.leaving, {})) {
      changes_roles_ = true;
      if (stripe.whole.size() <= job_.replicas()) break;  // its replacement was lost
      std::erase(stripe.whole, shard);
      changed_.insert(shard);
    }
  }
}

void PlanBuilder::AddMissing() {
  for (auto stripe = stripes_.begin(); stripe != stripes_.end(); ++stripe) {
    while (stripe->StayingCopies().size() < job_.replicas()) {
      if (!AddCopy(stripe, std::nullopt)) break;
    }
  }
}

absl::Status PlanBuilder::Drain() {
  for (auto stripe = stripes_.begin(); stripe != stripes_.end(); ++stripe) {
    for (const uint32_t donor : stripe->StayingCopies()) {
      const Daemon& daemon = daemons_[donor];
      if (!daemon.is_draining || AddCopy(stripe, donor)) continue;
      return Fail(absl::StatusCode::kResourceExhausted,
                  job_.replicas() > 1
                      ? absl::StrCat("the other daemons are too few or too full for ",
                                     job_.replicas(), " copies")
                      : "no daemon has room for " +
                            FormatBytes(daemon.gpu_load_bytes + daemon.other_load_bytes),
                  " of job '", job_.name,
                  "'; add one, with the job's --nvme-dir and --checkpoint-root if it needs them");
    }
  }
  return absl::OkStatus();
}

// Overflow gains most from a new daemon's GPUs, so it moves even if that makes the shards uneven.
void PlanBuilder::MoveOverflow() {
  for (const auto stripe : stripes_.InSpreadOrder()) {
    if (!stripe->may_be_on_gpu() || stripe->chunks.front().gpu != 0) continue;
    const auto fits = [&](uint32_t taker, const PlannedChunk& chunk) {
      return daemons_[taker].is_new && daemons_[taker].FitsOnGpus(chunk);
    };
    AddCopy(stripe, stripe->whole.front(), fits);
  }
}

void PlanBuilder::EvenOut() {
  // A daemon that joins a gpu-tier job is of use only for what its GPUs can hold.
  const bool needs_gpus = job_.tier == v1::TIER_GPU;
  uint64_t total_bytes = 0;
  uint64_t usable_daemons = 0;
  for (const Daemon& daemon : daemons_) {
    total_bytes += needs_gpus ? daemon.gpu_load_bytes : daemon.other_load_bytes;
    const bool has_room = daemon.free_bytes > 0 && (!needs_gpus || daemon.gpu_free_bytes > 0);
    if (!daemon.is_new || (has_room && !daemon.is_draining)) ++usable_daemons;
  }
  const uint64_t even_bytes = total_bytes / usable_daemons;

  for (const auto stripe : stripes_.InSpreadOrder()) {
    const uint32_t donor = std::ranges::max(stripe->whole, {}, [&](uint32_t shard) {
      return std::pair(SharesHost(*stripe, shard, shard), Load(shard, *stripe));
    });
    if (daemons_[donor].is_new) continue;  // MoveOverflow has moved it
    const bool donor_shares_host = SharesHost(*stripe, donor, donor);
    // Judging each chunk as if it were the largest keeps small ones from being split off many
    // stripes for the last few bytes.
    const PlannedChunk largest = std::ranges::max(stripe->chunks, {}, &PlannedChunk::total_bytes);
    const auto helps = [&](uint32_t taker, const PlannedChunk&) {
      const Daemon& daemon = daemons_[taker];
      if (!(needs_gpus ? daemon.FitsOnGpus(largest) : daemon.Fits(largest))) return false;
      if (donor_shares_host != SharesHost(*stripe, taker, donor)) return donor_shares_host;
      // A donor goes down to the even size. With replicas it also stops at the taker's size, since
      // the need for separate hosts can keep other shards far below the even size.
      const uint64_t least_bytes = job_.replicas() > 1 ? Load(taker, *stripe) : 0;
      const uint64_t donor_bytes = Load(donor, *stripe);
      return daemon.is_new && donor_bytes >= even_bytes + largest.total_bytes() / 2 &&
             donor_bytes > least_bytes + largest.total_bytes();
    };
    AddCopy(stripe, donor, helps);
  }
}

bool PlanBuilder::AddCopy(Stripes::Iterator stripe, std::optional<uint32_t> donor) {
  return AddCopy(stripe, donor, [&](uint32_t taker, const PlannedChunk& chunk) {
    return daemons_[taker].Fits(chunk);
  });
}

bool PlanBuilder::AddCopy(Stripes::Iterator stripe, std::optional<uint32_t> donor,
                          Accepts accepts) {
  const std::optional<uint32_t> taker = BestTaker(*stripe, donor, accepts);
  if (!taker) return false;
  Daemon& daemon = daemons_[*taker];
  const bool is_for_gpus = daemon.FitsOnGpus(stripe->chunks.front());
  size_t count = 0;
  for (PlannedChunk& chunk : stripe->chunks) {
    if (!accepts(*taker, chunk) || (is_for_gpus && !daemon.FitsOnGpus(chunk))) break;
    daemon.Claim(chunk);
    chunk.placed_bytes.reset();
    Load(*taker, *stripe) += chunk.total_bytes();
    if (donor) Load(*donor, *stripe) -= chunk.total_bytes();
    ++count;
  }
  stripes_.Split(stripe, count);
  changed_.insert(*taker);

  if (donor && job_.replicas() == 1) {
    // These daemons forward no sums, so a copy cannot fill while the job trains. The taker fetches
    // the chunks during the move instead.
    stripe->whole = {*taker};
    changed_.insert(*donor);
    return true;
  }
  (stripe->is_new ? stripe->whole : stripe->filling).push_back(*taker);
  if (donor) stripe->leaving.push_back(*donor);
  return true;
}

std::optional<uint32_t> PlanBuilder::BestTaker(const Stripe& stripe, std::optional<uint32_t> donor,
                                               Accepts accepts) {
  const PlannedChunk& first = stripe.chunks.front();
  const std::vector<uint32_t> copies = stripe.Copies();
  std::optional<uint32_t> best;
  std::tuple<bool, bool, int64_t> lowest;
  for (uint32_t shard = 0; shard < daemons_.size(); ++shard) {
    const Daemon& daemon = daemons_[shard];
    if (daemon.is_draining || std::ranges::count(copies, shard) > 0 || !accepts(shard, first)) {
      continue;
    }
    // Chunks that must be in main memory prefer the daemons whose GPUs the job can use.
    const bool suits_tier = first.may_be_on_gpu
                                ? daemon.FitsOnGpus(first)
                                : daemon.gpu_free_bytes > 0 || daemon.gpu_load_bytes > 0;
    const std::tuple cost(SharesHost(stripe, shard, donor), !suits_tier,
                          preference_ == Preference::kEmptiest
                              ? static_cast<int64_t>(Load(shard, stripe))
                              : -daemon.free_bytes);
    if (best && cost >= lowest) continue;
    best = shard;
    lowest = cost;
  }
  return best;
}

bool PlanBuilder::SharesHost(const Stripe& stripe, uint32_t shard,
                             std::optional<uint32_t> donor) const {
  const auto is_on_host = [&](uint32_t other) {
    return other != donor && !stripe.Leaves(other) &&
           stripes_.endpoint(other).host() == stripes_.endpoint(shard).host();
  };
  return std::ranges::any_of(stripe.whole, is_on_host) ||
         std::ranges::any_of(stripe.filling, is_on_host);
}

uint64_t& PlanBuilder::Load(uint32_t shard, const Stripe& stripe) {
  return stripe.may_be_on_gpu() ? daemons_[shard].gpu_load_bytes : daemons_[shard].other_load_bytes;
}

void PlanBuilder::CountLoads() {
  for (Daemon& daemon : daemons_) daemon.gpu_load_bytes = daemon.other_load_bytes = 0;
  for (const Stripe& stripe : stripes_) {
    const uint64_t bytes = stripe.TotalBytes();
    for (const uint32_t shard : stripe.StayingCopies()) Load(shard, stripe) += bytes;
  }
}

void PlanBuilder::ChoosePrimariesAndGpus() {
  changes_roles_ |= stripes_.ChoosePrimaries();
  if (job_.tier != v1::TIER_GPU) return;
  const auto chunks = stripes_.ChunksByPrimary();
  for (const uint32_t shard : changed_) {
    const Daemon& daemon = daemons_[shard];
    AssignGpus(chunks[shard], daemon.max_gpu_bytes, daemon.gpu_allowance_bytes);
  }
}

}  // namespace zerod::server
