#include "server/coordinator/placement/planner.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/messages.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/placement/gpu_assignment.h"
#include "server/coordinator/placement/gpu_limits.h"
#include "server/coordinator/placement/plan_builder.h"

namespace zerod::server {
namespace {

using CandidatesFor = absl::FunctionRef<std::vector<Candidate>(const JobSetup&)>;
using enum PlanBuilder::Preference;

// Daemons exchange sums only if the job has replicas, and then each needs lanes as a trainer does.
uint64_t StagingBytesOf(const JobSetup& job, size_t trainers, size_t other_daemons) {
  return StagingBytes(trainers + (job.replicas() > 1 ? other_daemons : 0));
}

std::vector<Candidate> Suitable(std::vector<Candidate> candidates, const JobSetup& job,
                                const PlacementRequest& request) {
  std::erase_if(candidates, [](const Candidate& candidate) { return candidate.is_draining; });
  // If none will do, the error that follows says more than one could here.
  const auto avoid = [&](const auto& is_unsuitable) {
    if (!std::ranges::all_of(candidates, is_unsuitable)) std::erase_if(candidates, is_unsuitable);
  };
  avoid([&](const Candidate& candidate) { return !Reaches(request.forced_transport, candidate); });
  avoid([&](const Candidate& candidate) {
    return !request.save_directory.empty() &&
           !job.MayWrite(candidate.checkpoint_roots, request.save_directory);
  });
  return candidates;
}

// A job that asks for the gpu tier gets the cpu tier if it has replicas or no GPU has room. It gets
// more than its allowance if main memory cannot hold the rest.
void ChooseTier(JobSetup& job, size_t trainers, CandidatesFor candidates_for) {
  if (job.replicas() > 1 && job.tier == v1::TIER_GPU) job.tier = v1::TIER_CPU;
  if (job.tier != v1::TIER_GPU) return;
  if (const uint64_t allowance_bytes = job.gpu_limits.allowance_bytes(); allowance_bytes > 0) {
    const uint64_t state_bytes = TotalFootprint(job.layout, job.tier).memory_bytes;
    job.gpu_limits.set_allowance_bytes(
        std::max(allowance_bytes,
                 LeastAllowance(job, state_bytes, candidates_for(job), StagingBytes(trainers))));
  }
  const auto has_room = [](const Candidate& candidate) {
    return GpuCapacity(candidate.gpu_bytes) > 0;
  };
  if (std::ranges::none_of(candidates_for(job), has_room)) job.tier = v1::TIER_CPU;
}

absl::Status DoesNotFit(const JobSetup& job, size_t copies, std::span<const Candidate> candidates,
                        uint64_t staging_bytes) {
  const Footprint state = TotalFootprint(job.layout, job.tier);
  uint64_t gpu_state_bytes = 0;
  for (const Stripe& stripe : Stripes(job, candidates)) {
    for (const PlannedChunk& chunk : stripe.chunks) {
      if (chunk.may_be_on_gpu) gpu_state_bytes += chunk.state_bytes();
    }
  }
  const uint64_t transfer_bytes =
      staging_bytes + std::ranges::max(candidates, {}, &Candidate::overhead_bytes).overhead_bytes;
  uint64_t free_bytes = 0;
  for (const Candidate& candidate : candidates) {
    free_bytes += candidate.free_bytes;
    if (candidate.free_bytes < transfer_bytes) continue;
    free_bytes += std::min(GpuCapacity(candidate.gpu_bytes), gpu_state_bytes);
  }
  const std::string size = FormatBytes(state.memory_bytes);
  const bool has_replicas = job.replicas() > 1;
  return Fail(absl::StatusCode::kResourceExhausted, "the job needs ",
              has_replicas ? absl::StrCat(copies, " copies of ", size, " on different daemons,")
                           : size + " for its state",
              " and ", FormatBytes(transfer_bytes), " on each daemon for transfers, but ",
              candidates.size(), candidates.size() == 1 ? " daemon has " : " daemons have ",
              FormatBytes(free_bytes), " free; raise --memory, ",
              has_replicas           ? "add a daemon, lower zerod.replicas"
              : state.disk_bytes > 0 ? "use fewer trainers"
                                     : "add a daemon, set offload_optimizer.device to \"nvme\"",
              " or delete a job");
}

absl::Status PlaceOn(std::span<const Candidate> candidates, const PlacementRequest& request,
                     JobSetup& job) {
  if (candidates.empty()) {
    return Refused("the job asks for the nvme tier, but no daemon was started with --nvme-dir");
  }
  const size_t copies = std::min<size_t>(job.replicas(), candidates.size());
  if (copies < job.replicas() && !request.accepts_fewer_copies) {
    return Refused("zerod.replicas is ", job.replicas(), ", but only ", copies,
                   copies == 1 ? " daemon" : " daemons",
                   " can take the job, and each copy needs its own; start more, or lower it");
  }
  const uint64_t staging_bytes = StagingBytesOf(job, request.trainers, candidates.size() - 1);
  for (const auto preference : {kEmptiest, kMostRoom}) {
    PlanBuilder plan(job, candidates, staging_bytes, preference);
    if (plan.PlaceNew(copies).has_value()) continue;
    plan.WriteTo(job);
    return absl::OkStatus();
  }
  return DoesNotFit(job, copies, candidates, staging_bytes);
}

// Gives `next`, which is the job with its new tensors and GPU limits, its placement and shards.
absl::Status ExtendInto(const JobSetup& job, std::span<const int32_t> sources,
                        std::vector<Room> rooms, bool obeys_allowances, JobSetup& next) {
  std::vector<Candidate> candidates;
  for (int i = 0; i < job.placement.daemons_size(); ++i) {
    LimitGpuRoom(next, job.shards[i].daemon, job.placement.daemons(i), rooms[i]);
    candidates.push_back({.daemon = job.shards[i].daemon,
                          .free_bytes = rooms[i].memory_bytes,
                          .gpu_bytes = rooms[i].gpu_bytes});
  }
  absl::Status error;
  for (const auto preference : {kEmptiest, kMostRoom}) {
    PlanBuilder plan(job, candidates, 0, preference);
    plan.Amend(next, sources, obeys_allowances);
    const auto shortfall = plan.PlaceNew(std::min<size_t>(job.replicas(), job.shards.size()));
    if (!shortfall) {
      plan.WriteTo(next);
      return absl::OkStatus();
    }
    error.Update(
        Fail(absl::StatusCode::kResourceExhausted,
             job.replicas() > 1
                 ? absl::StrCat("the job's daemons have no room for ", job.replicas(),
                                " copies of the changed job")
                 : absl::StrCat("the changed job needs ", FormatBytes(shortfall->growth_bytes),
                                " more on ", job.DaemonName(shortfall->shard), ", which has ",
                                FormatBytes(rooms[shortfall->shard].memory_bytes), " free"),
             "; delete another job, or undo the change, save, and resume with more --memory"));
  }
  return error;
}

}  // namespace

Footprint TotalFootprint(const Layout& layout, v1::Tier tier) {
  Footprint total;
  for (const TensorLayout& tensor : layout.tensors()) {
    for (int64_t chunk = 0; chunk < tensor.chunks(); ++chunk) {
      total += ChunkFootprint(tensor, tensor.ChunkElements(chunk), tier);
    }
  }
  return total;
}

bool Reaches(const v1::ForcedTransport& forced, const Candidate& candidate) {
  if (forced.has_shm()) {
    // Containers have names of their own, and a host that restarts has another boot id.
    const v1::ForcedTransport::Shm& shm = forced.shm();
    return shm.host() == candidate.endpoint.host() || shm.boot_id() == candidate.boot_id ||
           shm.boot_id().empty() || candidate.boot_id.empty();
  }
  if (!forced.has_nccl()) return true;
  const v1::DeviceInfo& own = forced.nccl();
  const auto is_another = [&](const std::string& gpu) {
    return IsAnotherGpuToNccl(own, gpu, candidate.nccl.host_id);
  };
  return candidate.nccl.version == own.nccl_version() &&
         std::ranges::any_of(candidate.nccl.gpus, is_another);
}

absl::Status WithUnreached(const absl::Status& error, const v1::Endpoint& daemon) {
  return Fail(error.code(), error.message(), "; its trainers' zerod.transport cannot reach daemon ",
              daemon.address());
}

absl::Status PlaceJob(JobSetup& job, const PlacementRequest& request,
                      CandidatesFor candidates_for) {
  const auto suitable = [&](const JobSetup& setup) {
    return Suitable(candidates_for(setup), setup, request);
  };
  ChooseTier(job, request.trainers, suitable);
  absl::Status placed = PlaceOn(suitable(job), request, job);
  if (placed.ok()) return placed;
  for (const Candidate& candidate : candidates_for(job)) {
    if (!Reaches(request.forced_transport, candidate)) {
      return WithUnreached(placed, candidate.endpoint);
    }
  }
  return placed;
}

absl::StatusOr<JobSetup> ExtendJob(const JobSetup& job, const v1::GpuLimits& limits,
                                   const v1::Amend& amend, const Layout& layout,
                                   const std::vector<Room>& rooms) {
  const std::span sources(amend.sources().data(), amend.sources().size());
  JobSetup next = job;
  next.spec = amend.spec();
  next.layout = layout;
  next.gpu_limits = limits;
  next.gpu_limits.set_least_released_elements(job.gpu_limits.least_released_elements());
  if (ExtendInto(job, sources, rooms, /*obeys_allowances=*/true, next).ok()) return next;
  next.gpu_limits = job.gpu_limits;
  ZEROD_RETURN_IF_ERROR(ExtendInto(job, sources, rooms, /*obeys_allowances=*/false, next));
  return next;
}

absl::StatusOr<Relocation> RelocateJob(const JobSetup& job, std::span<const Candidate> candidates,
                                       size_t trainers) {
  const uint64_t staging_bytes = StagingBytesOf(job, trainers, job.shards.size());
  // Without copies to repair, only a daemon that joins or drains makes chunks change their daemon.
  const std::set<PeerId> daemons = job.Daemons();
  const auto joins_or_drains = [&](const Candidate& candidate) {
    return daemons.contains(candidate.daemon) == candidate.is_draining;
  };
  if (job.replicas() == 1 && std::ranges::none_of(candidates, joins_or_drains)) {
    return ReassignGpus(job, candidates, staging_bytes);
  }
  absl::StatusOr<Relocation> plan =
      PlanBuilder(job, candidates, staging_bytes, kEmptiest).NextMove();
  if (!plan.ok()) plan = PlanBuilder(job, candidates, staging_bytes, kMostRoom).NextMove();
  if (plan.ok() && plan->IsEmpty()) return ReassignGpus(job, candidates, staging_bytes);
  return plan;
}

}  // namespace zerod::server
