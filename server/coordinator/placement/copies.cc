#include "server/coordinator/placement/copies.h"

#include <algorithm>

#include "server/coordinator/placement/stripes.h"

namespace zerod::server {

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
  Stripes stripes(job);
  for (Stripe& stripe : stripes) {
    for (std::vector<uint32_t>* list : {&stripe.whole, &stripe.filling, &stripe.leaving}) {
      std::erase_if(*list, [&](uint32_t shard) { return job.shards[shard].is_lost; });
    }
  }
  stripes.ChoosePrimaries();
  stripes.WriteTo(job);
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
