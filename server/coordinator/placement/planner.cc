#include "server/coordinator/placement/planner.h"

#include <algorithm>

#include "common/status.h"
#include "server/coordinator/placement/copies.h"
#include "server/coordinator/placement/gpu_placement.h"
#include "server/coordinator/placement/reach.h"

namespace zerod::server {
namespace {

using Source = absl::FunctionRef<std::vector<Candidate>(const JobSetup&)>;

absl::StatusOr<std::vector<Candidate>> OffersForNew(const JobSetup& job,
                                                    const PlacementRequest& request,
                                                    Source candidates_for) {
  std::vector<Candidate> offers = candidates_for(job);
  std::erase_if(offers, [](const Candidate& offer) { return offer.is_draining; });
  // If none will do, the error that follows says more than one could here.
  const auto avoid = [&](const auto& is_unfit) {
    if (!std::ranges::all_of(offers, is_unfit)) std::erase_if(offers, is_unfit);
  };
  avoid([&](const Candidate& offer) { return !Reaches(request.forced_transport, offer); });
  if (!request.save_directory.empty()) {
    avoid([&](const Candidate& offer) {
      return !job.MayWrite(offer.checkpoint_roots, request.save_directory);
    });
  }
  if (!offers.empty()) return offers;
  return Refused("the job asks for the nvme tier, but no daemon was started with --nvme-dir");
}

absl::Status PlaceOnce(const PlacementRequest& request, Source candidates_for, JobSetup& job) {
  ZEROD_ASSIGN_OR_RETURN(std::vector<Candidate> offers, OffersForNew(job, request, candidates_for));
  const uint64_t staging_bytes = StagingBytes(request.trainers);
  if (const uint64_t allowance_bytes = job.gpu_limits.allowance_bytes(); allowance_bytes > 0) {
    job.gpu_limits.set_allowance_bytes(
        std::max(allowance_bytes, LeastAllowance(job, offers, staging_bytes)));
    ZEROD_ASSIGN_OR_RETURN(offers, OffersForNew(job, request, candidates_for));
  }
  std::vector<Room> rooms;
  rooms.reserve(offers.size());
  for (const Candidate& offer : offers) rooms.push_back({offer.free_bytes, offer.gpu_bytes});
  const auto has_gpu_room = [](const Room& room) { return GpuCapacity(room.gpu_bytes) > 0; };
  if (job.tier == v1::TIER_GPU && std::ranges::none_of(rooms, has_gpu_room)) {
    job.tier = v1::TIER_CPU;
    ZEROD_ASSIGN_OR_RETURN(offers, OffersForNew(job, request, candidates_for));
  }
  const uint64_t overhead_bytes =
      std::ranges::max(offers, {}, &Candidate::overhead_bytes).overhead_bytes;
  ZEROD_ASSIGN_OR_RETURN(const Plan plan,
                         PlaceWithGpus(job, rooms, overhead_bytes + staging_bytes));
  job.placement.mutable_ranges()->Add(plan.ranges.begin(), plan.ranges.end());
  std::vector<Room> shard_rooms;
  for (const Plan::Share& share : plan.shares) {
    const Candidate& offer = offers[share.daemon];
    shard_rooms.push_back(rooms[share.daemon]);
    *job.placement.add_daemons() = offer.endpoint;
    JobSetup::Shard& shard = job.shards.emplace_back(JobSetup::Shard{offer.daemon, share.chunks});
    shard.size.set_memory_bytes(share.size.memory_bytes + offer.overhead_bytes);
    shard.size.set_disk_bytes(share.size.disk_bytes);
    shard.checkpoint_roots = offer.checkpoint_roots;
  }
  SpreadOverGpus(job, shard_rooms);
  return absl::OkStatus();
}

absl::Status PlaceReplicated(const PlacementRequest& request, Source candidates_for,
                             JobSetup& job) {
  if (job.tier == v1::TIER_GPU) job.tier = v1::TIER_CPU;
  ZEROD_ASSIGN_OR_RETURN(const std::vector<Candidate> offers,
                         OffersForNew(job, request, candidates_for));
  // A job that has been running goes on with the copies that it can get.
  if (offers.size() < job.replicas() && !request.accepts_fewer_copies) {
    return Refused("zerod.replicas is ", job.replicas(), ", but only ", offers.size(),
                   offers.size() == 1 ? " daemon" : " daemons",
                   " can take the job, and each copy needs its own; start more, or lower it");
  }
  ZEROD_ASSIGN_OR_RETURN(job,
                         PlaceCopies(job, std::min<size_t>(job.replicas(), offers.size()), offers,
                                     StagingBytes(request.trainers + offers.size() - 1)));
  return absl::OkStatus();
}

}  // namespace

absl::Status PlaceJob(JobSetup& job, const PlacementRequest& request, Source candidates_for) {
  absl::Status placed = job.replicas() > 1 ? PlaceReplicated(request, candidates_for, job)
                                           : PlaceOnce(request, candidates_for, job);
  if (placed.ok()) return placed;
  for (const Candidate& candidate : candidates_for(job)) {
    if (!Reaches(request.forced_transport, candidate))
      return WithUnreached(placed, candidate.endpoint);
  }
  return placed;
}

absl::StatusOr<JobSetup> ExtendJob(const JobSetup& job, const v1::GpuLimits& limits,
                                   const v1::Amend& amend, const Layout& layout,
                                   const std::vector<Room>& rooms) {
  if (job.replicas() == 1) return ExtendWithGpus(job, limits, amend, layout, rooms);
  std::vector<uint64_t> free_bytes;
  free_bytes.reserve(rooms.size());
  for (const Room& room : rooms) free_bytes.push_back(room.memory_bytes);
  return ExtendCopies(job, amend, layout, free_bytes);
}

absl::StatusOr<Relocation> RelocateJob(const JobSetup& job, std::span<const Candidate> candidates,
                                       size_t trainers) {
  absl::StatusOr<Relocation> plan =
      job.replicas() > 1 ? Replan(job, candidates, StagingBytes(trainers + job.shards.size()))
                         : Rebalance(job, candidates, StagingBytes(trainers));
  if (plan.ok() && plan->IsEmpty()) return RefitOnGpus(job, candidates, StagingBytes(trainers));
  return plan;
}

}  // namespace zerod::server
