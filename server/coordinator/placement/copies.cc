#include "server/coordinator/placement/copies.h"

#include <algorithm>
#include <optional>

#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/placement/placement.h"
#include "server/coordinator/placement/stripes.h"

namespace zerod::server {
namespace {

// A plan in the making. Its job has a shard for every daemon that could take part.
class CopyPlanner {
 public:
  // Even shares may leave the last copies no two daemons with room. Going by room never does.
  enum class Preference { kEven, kByRoom };

  CopyPlanner(JobSetup job, std::span<const Candidate> offers, uint64_t staging_bytes)
      : job_(std::move(job)), sites_(job_.shards.size()) {
    for (const Candidate& offer : offers) Consider(offer, staging_bytes);
    SetStripes(CutStripes(job_, std::max<size_t>(sites_.size(), 1)));
  }
  CopyPlanner(JobSetup job, std::vector<Stripe> stripes, std::span<const uint64_t> free_bytes)
      : job_(std::move(job)) {
    for (const uint64_t bytes : free_bytes) sites_.push_back({.free_bytes = bytes});
    SetStripes(std::move(stripes));
  }

  // For the stripes that have no copy. Returns whether all fit.
  bool PlaceNew(uint32_t copies, Preference preference) {
    for (Stripe& stripe : stripes_) {
      if (!stripe.whole.empty()) continue;
      while (stripe.whole.size() < copies) {
        const std::optional<uint32_t> taker = Taker(stripe, std::nullopt, preference);
        if (!taker) return false;
        Add(stripe, *taker, stripe.whole);
      }
    }
    return true;
  }

  void DropLeaving() {
    for (Stripe& stripe : stripes_) {
      for (const uint32_t shard : std::exchange(stripe.leaving, {})) {
        if (stripe.whole.size() <= job_.replicas()) break;  // its replacement was lost
        std::erase(stripe.whole, shard);
        Resize(shard, stripe.size, -1);
      }
    }
  }

  void AddMissing() {
    for (Stripe& stripe : stripes_) {
      while (stripe.Staying().size() < job_.replicas()) {
        const std::optional<uint32_t> taker = Taker(stripe, std::nullopt);
        if (!taker) break;
        Add(stripe, *taker, stripe.filling);
      }
    }
  }

  // Returns whether every copy on a draining daemon found a place.
  bool Drain() {
    for (Stripe& stripe : stripes_) {
      for (const uint32_t shard : stripe.whole) {
        if (!sites_[shard].is_draining) continue;
        const std::optional<uint32_t> taker = Taker(stripe, shard);
        if (!taker) return false;
        Replace(stripe, shard, *taker);
      }
    }
    return true;
  }

  void Spread() {
    for (const size_t index : SpreadOrder(stripes_.size())) {
      Stripe& stripe = stripes_[index];
      const uint32_t donor = std::ranges::max(stripe.whole, {}, [&](uint32_t shard) {
        return std::pair(SharesHost(stripe, shard, shard), sites_[shard].bulk);
      });
      const std::optional<uint32_t> taker = Taker(stripe, donor);
      if (!taker) continue;
      const bool was_crowded = SharesHost(stripe, donor, donor);
      const bool is_crowded = SharesHost(stripe, *taker, donor);
      const bool evens_out = sites_[*taker].is_new &&
                             sites_[*taker].bulk + 2 * Bulk(stripe.size) <= sites_[donor].bulk;
      if (was_crowded != is_crowded ? was_crowded : evens_out) Replace(stripe, donor, *taker);
    }
  }

  bool has_changed() const { return !changed_.empty(); }

  Relocation Finish() && {
    ChoosePrimaries(stripes_, sites_.size());
    JoinStripes(stripes_, job_);
    return {std::move(job_), std::move(changed_)};
  }

 private:
  struct Site {
    uint64_t free_bytes = 0;
    uint64_t bulk = 0;  // of the copies that stay
    bool is_draining = false;
    bool is_new = false;
  };

  void Consider(const Candidate& offer, uint64_t staging_bytes) {
    const size_t shard = std::ranges::find(job_.shards, offer.daemon, &JobSetup::Shard::daemon) -
                         job_.shards.begin();
    const bool is_new = shard == job_.shards.size();
    // A shard that changes has a second overhead for a while.
    const uint64_t kept_bytes = offer.overhead_bytes + (is_new ? staging_bytes : 0);
    if (is_new) {
      job_.shards.push_back({.daemon = offer.daemon, .checkpoint_roots = offer.checkpoint_roots});
      job_.shards.back().size.set_memory_bytes(offer.overhead_bytes);
      *job_.placement.add_daemons() = offer.endpoint;
      sites_.emplace_back();
    }
    sites_[shard] = {.free_bytes = offer.free_bytes - std::min(offer.free_bytes, kept_bytes),
                     .is_draining = offer.is_draining,
                     .is_new = is_new};
  }

  void SetStripes(std::vector<Stripe> stripes) {
    stripes_ = std::move(stripes);
    for (const Stripe& stripe : stripes_) {
      for (const uint32_t shard : stripe.Staying()) sites_[shard].bulk += Bulk(stripe.size);
    }
  }

  // With a copy that stays, other than that of `donor`.
  bool SharesHost(const Stripe& stripe, uint32_t shard, std::optional<uint32_t> donor) const {
    const auto host = [&](uint32_t of) -> const std::string& {
      return job_.placement.daemons(static_cast<int>(of)).host();
    };
    return std::ranges::any_of(stripe.Staying(), [&](uint32_t other) {
      return other != donor && host(other) == host(shard);
    });
  }

  std::optional<uint32_t> Taker(const Stripe& stripe, std::optional<uint32_t> donor,
                                Preference preference = Preference::kEven) const {
    std::optional<uint32_t> best;
    std::pair<bool, uint64_t> lowest;
    for (uint32_t shard = 0; shard < sites_.size(); ++shard) {
      const Site& site = sites_[shard];
      if (site.is_draining || site.free_bytes < stripe.size.memory_bytes || stripe.IsOn(shard)) {
        continue;
      }
      const std::pair cost(SharesHost(stripe, shard, donor),
                           preference == Preference::kEven ? site.bulk : ~site.free_bytes);
      if (best && cost >= lowest) continue;
      best = shard;
      lowest = cost;
    }
    return best;
  }

  void Add(const Stripe& stripe, uint32_t shard, std::vector<uint32_t>& list) {
    list.push_back(shard);
    sites_[shard].free_bytes -= stripe.size.memory_bytes;
    sites_[shard].bulk += Bulk(stripe.size);
    Resize(shard, stripe.size, 1);
  }

  void Replace(Stripe& stripe, uint32_t donor, uint32_t taker) {
    stripe.leaving.push_back(donor);
    sites_[donor].bulk -= Bulk(stripe.size);
    Add(stripe, taker, stripe.filling);
  }

  void Resize(uint32_t shard, const Footprint& size, int sign) {
    v1::ShardSize& total = job_.shards[shard].size;
    total.set_memory_bytes(total.memory_bytes() + sign * size.memory_bytes);
    total.set_disk_bytes(total.disk_bytes() + sign * size.disk_bytes);
    changed_.insert(job_.shards[shard].daemon);
  }

  JobSetup job_;
  std::vector<Site> sites_;  // by shard
  std::vector<Stripe> stripes_;
  std::set<PeerId> changed_;
};

std::optional<JobSetup> PlaceAnyhow(const CopyPlanner& start, uint32_t copies) {
  for (const auto preference : {CopyPlanner::Preference::kEven, CopyPlanner::Preference::kByRoom}) {
    CopyPlanner planner = start;
    if (planner.PlaceNew(copies, preference)) return std::move(planner).Finish().next;
  }
  return std::nullopt;
}

Footprint SizeOn(uint32_t shard, const std::vector<Stripe>& stripes) {
  Footprint size;
  for (const Stripe& stripe : stripes) {
    if (stripe.IsOn(shard)) size += stripe.size;
  }
  return size;
}

}  // namespace

absl::StatusOr<JobSetup> PlaceCopies(JobSetup job, uint32_t copies,
                                     std::span<const Candidate> offers, uint64_t staging_bytes) {
  const Footprint state = TotalFootprint(job.layout, job.tier);
  if (auto placed = PlaceAnyhow(CopyPlanner(std::move(job), offers, staging_bytes), copies)) {
    return *std::move(placed);
  }
  uint64_t free_bytes = 0;
  for (const Candidate& offer : offers) free_bytes += offer.free_bytes;
  return Fail(absl::StatusCode::kResourceExhausted, "the job needs ", copies, " copies of ",
              FormatBytes(state.memory_bytes), " on different daemons, and ",
              FormatBytes(staging_bytes + offers.front().overhead_bytes),
              " on each daemon for transfers, but ", offers.size(), " daemons have ",
              FormatBytes(free_bytes),
              " free; raise --memory, add a daemon, lower zerod.replicas or delete a job");
}

absl::StatusOr<Relocation> Replan(const JobSetup& job, std::span<const Candidate> offers,
                                  uint64_t staging_bytes) {
  CopyPlanner planner(job, offers, staging_bytes);
  planner.DropLeaving();
  if (!planner.has_changed()) planner.AddMissing();
  if (!planner.has_changed() && !planner.Drain()) {
    return Fail(absl::StatusCode::kResourceExhausted, "the other daemons are too few or too full ",
                "for ", job.replicas(), " copies of job '", job.name,
                "'; add one, with the job's --nvme-dir and --checkpoint-root if it needs them");
  }
  if (!planner.has_changed()) planner.Spread();
  Relocation relocation = std::move(planner).Finish();
  relocation.changes_roles =
      relocation.next.placement.SerializeAsString() != job.placement.SerializeAsString();
  return relocation;
}

absl::StatusOr<JobSetup> ExtendCopies(const JobSetup& job, const v1::Amend& amend,
                                      const Layout& layout, std::span<const uint64_t> free_bytes) {
  const RangeIndex ranges(job.placement);
  const std::vector<Stripe> before = CutStripes(job, job.shards.size());
  std::vector<Stripe> stripes =
      CutStripes(layout, job.tier, job.shards.size(), [&](uint32_t tensor, int64_t index) {
        const int32_t source = amend.sources(static_cast<int>(tensor));
        return source < 0 ? nullptr
                          : ranges.Find(job.layout.tensors()[source].first_chunk() + index);
      });
  absl::Status no_room =
      Fail(absl::StatusCode::kResourceExhausted, "the job's daemons have no room for ",
           job.replicas(), " copies of the changed job; delete another job, or undo the change, ",
           "save, and resume with more --memory");

  JobSetup next = job;
  next.spec = amend.spec();
  next.layout = layout;
  const uint64_t old_records_bytes = TensorRecordsBytes(job.layout.names());
  const uint64_t records_bytes = TensorRecordsBytes(layout.names());
  std::vector<uint64_t> left_bytes;
  for (uint32_t shard = 0; shard < job.shards.size(); ++shard) {
    const Footprint was = SizeOn(shard, before);
    const Footprint now = SizeOn(shard, stripes);
    v1::ShardSize& size = next.shards[shard].size;
    const uint64_t limit_bytes = size.memory_bytes() + free_bytes[shard];
    size.set_memory_bytes(size.memory_bytes() + records_bytes + now.memory_bytes -
                          old_records_bytes - was.memory_bytes);
    size.set_disk_bytes(now.disk_bytes);
    if (size.memory_bytes() > limit_bytes) return no_room;
    left_bytes.push_back(limit_bytes - size.memory_bytes());
  }
  std::optional<JobSetup> placed =
      PlaceAnyhow(CopyPlanner(std::move(next), std::move(stripes), left_bytes),
                  std::min<size_t>(job.replicas(), job.shards.size()));
  if (!placed) return no_room;
  return *std::move(placed);
}

uint32_t FewestCopies(const JobSetup& job, bool must_be_present) {
  const auto counts = [&](uint32_t shard) {
    return !job.shards[shard].is_lost && (!must_be_present || job.shards[shard].daemon != 0);
  };
  uint32_t fewest = job.replicas();
  for (const v1::Placement::Range& range : job.placement.ranges()) {
    fewest = std::min<uint32_t>(
        fewest, (counts(range.daemon()) ? 1 : 0) + std::ranges::count_if(range.backups(), counts));
  }
  return fewest;
}

JobSetup WithoutLost(JobSetup job) {
  std::vector<Stripe> stripes = CutStripes(job, job.shards.size());
  for (Stripe& stripe : stripes) {
    for (std::vector<uint32_t>* list : {&stripe.whole, &stripe.filling, &stripe.leaving}) {
      std::erase_if(*list, [&](uint32_t shard) { return job.shards[shard].is_lost; });
    }
  }
  ChoosePrimaries(stripes, job.shards.size());
  JoinStripes(stripes, job);
  return job;
}

bool IsFilling(const v1::Placement& placement) {
  return std::ranges::any_of(placement.ranges(), [](const v1::Placement::Range& range) {
    return !range.filling().empty();
  });
}

void FinishFill(v1::Placement& placement) {
  for (v1::Placement::Range& range : *placement.mutable_ranges()) {
    range.mutable_backups()->MergeFrom(range.filling());
    std::sort(range.mutable_backups()->begin(), range.mutable_backups()->end());
    range.clear_filling();
  }
}

}  // namespace zerod::server
