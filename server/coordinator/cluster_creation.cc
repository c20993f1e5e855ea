// How the cluster makes a job: which daemons get it, and on which tier.
#include <algorithm>

#include "common/footprint.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/cluster.h"
#include "server/coordinator/copies.h"
#include "server/coordinator/gpu_placement.h"
#include "server/coordinator/reach.h"

namespace zerod::server {

absl::StatusOr<Job*> Cluster::CreateJob(const v1::Attach& attach, const v1::StoredJob* lost,
                                        const Caller& caller) {
  if (lost == nullptr && jobs_.size() + lost_.size() >= options_.max_jobs) {
    return Fail(absl::StatusCode::kResourceExhausted, "the cluster has ", options_.max_jobs,
                " jobs, which is its --max-jobs");
  }
  const auto is_open = [](const auto& entry) {
    return !entry.second.is_draining && !entry.second.is_stopping;
  };
  if (std::ranges::none_of(daemons_, is_open)) {
    return Unavailable("the coordinator has no daemons yet, or only drained ones");
  }
  // This comes before the spec is copied, since those copies are what would not fit.
  const TensorNames names = TensorNames::Of(attach.spec());
  uint64_t budget_bytes = 0;
  for (const auto& [peer, daemon] : daemons_) {
    budget_bytes = std::max(budget_bytes, daemon.hello.memory_budget_bytes());
  }
  if (TensorRecordsBytes(names) > budget_bytes) {
    return Fail(absl::StatusCode::kResourceExhausted, "the records and names of ", names.count,
                " tensors take ", FormatBytes(TensorRecordsBytes(names)),
                " on each daemon, but the largest --memory is ", FormatBytes(budget_bytes),
                "; raise it, or stack small tensors into larger ones");
  }
  const bool goes_on = lost != nullptr && !TakesOver(attach, lost->trainers());
  const bool is_recorded = goes_on && lost->replicas() > 0;
  const v1::Tier tier = is_recorded ? lost->tier() : attach.tier();
  const uint32_t replicas = is_recorded ? lost->replicas() : attach.replicas();
  JobSetup setup{.name = attach.job(),
                 .ephemeral = attach.ephemeral(),
                 .spec = attach.spec(),
                 .tier = tier,
                 .asked_tier = tier,
                 .gpus = {attach.gpus().begin(), attach.gpus().end()},
                 .gpu_limits = attach.gpu_limits(),
                 .leases = leases_,
                 .is_durable = is_durable_,
                 .is_journaled = options_.election != 0 || (is_durable_ && replicas > 1)};
  ZEROD_ASSIGN_OR_RETURN(setup.layout, Layout::Create(attach.spec()));
  v1::Owner& owner = *setup.placement.mutable_owner();
  owner.set_name(caller.name);
  owner.set_is_confined(!caller.is_admin);
  if (lost != nullptr) owner = lost->owner();
  if (replicas > 1) setup.placement.set_replicas(replicas);
  const std::string saves = goes_on ? lost->periodic_save().directory() : "";
  absl::Status placed = replicas > 1 ? PlaceReplicated(attach, saves, lost != nullptr, setup)
                                     : PlaceOnce(attach, saves, setup);
  if (!placed.ok()) {
    for (const Offer& offer : OffersFor(setup)) {
      if (!Reaches(attach.forced_transport(), offer)) return WithUnreached(placed, offer.endpoint);
    }
    return placed;
  }
  setup.id = id_ + new_id_();

  const Footprint total = TotalFootprint(setup.layout, setup.tier);
  outbox_.Note(LogLevel::kInfo, "job '", setup.name,
               "' created: ", setup.layout.trainable_elements(), " parameters, ",
               setup.replicas() > 1 ? absl::StrCat(FewestCopies(setup), " times ") : "",
               FormatBytes(std::max(total.memory_bytes, total.disk_bytes)),
               setup.tier == v1::TIER_NVME ? " on disk" : "", " in ", setup.shards.size(),
               setup.shards.size() == 1 ? " shard" : " shards");
  std::unique_ptr<Job>& job = jobs_[setup.id];
  job = std::make_unique<Job>(std::move(setup), JobContext(), lost);
  return job.get();
}

absl::StatusOr<std::vector<Offer>> Cluster::OffersForNew(const JobSetup& job,
                                                         const v1::Attach& attach,
                                                         const std::string& saves) const {
  std::vector<Offer> offers = OffersFor(job);
  std::erase_if(offers, [](const Offer& offer) { return offer.is_draining; });
  // If none will do, the error that follows says more than one could here.
  const auto avoid = [&](const auto& is_unfit) {
    if (!std::ranges::all_of(offers, is_unfit)) std::erase_if(offers, is_unfit);
  };
  avoid([&](const Offer& offer) { return !Reaches(attach.forced_transport(), offer); });
  if (!saves.empty()) {
    avoid([&](const Offer& offer) { return !job.MayWrite(offer.checkpoint_roots, saves); });
  }
  if (!offers.empty()) return offers;
  return Refused("the job asks for the nvme tier, but no daemon was started with --nvme-dir");
}

absl::Status Cluster::PlaceOnce(const v1::Attach& attach, const std::string& saves,
                                JobSetup& job) const {
  ZEROD_ASSIGN_OR_RETURN(std::vector<Offer> offers, OffersForNew(job, attach, saves));
  const uint64_t staging_bytes = StagingBytes(attach.min_trainers());
  if (const uint64_t allowance_bytes = job.gpu_limits.allowance_bytes(); allowance_bytes > 0) {
    job.gpu_limits.set_allowance_bytes(
        std::max(allowance_bytes, LeastAllowance(job, offers, staging_bytes)));
    ZEROD_ASSIGN_OR_RETURN(offers, OffersForNew(job, attach, saves));
  }
  std::vector<Room> rooms;
  rooms.reserve(offers.size());
  for (const Offer& offer : offers) rooms.push_back({offer.free_bytes, offer.gpu_bytes});
  const auto has_gpu_room = [](const Room& room) { return GpuCapacity(room.gpu_bytes) > 0; };
  if (job.tier == v1::TIER_GPU && std::ranges::none_of(rooms, has_gpu_room)) {
    job.tier = v1::TIER_CPU;
    ZEROD_ASSIGN_OR_RETURN(offers, OffersForNew(job, attach, saves));
  }
  const uint64_t overhead_bytes =
      std::ranges::max(offers, {}, &Offer::overhead_bytes).overhead_bytes;
  ZEROD_ASSIGN_OR_RETURN(const Plan plan,
                         PlaceWithGpus(job, rooms, overhead_bytes + staging_bytes));
  job.placement.mutable_runs()->Add(plan.runs.begin(), plan.runs.end());
  std::vector<Room> shard_rooms;
  for (const Plan::Share& share : plan.shares) {
    const Offer& offer = offers[share.daemon];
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

absl::Status Cluster::PlaceReplicated(const v1::Attach& attach, const std::string& saves,
                                      bool rolls_back, JobSetup& job) const {
  if (job.tier == v1::TIER_GPU) job.tier = v1::TIER_CPU;
  ZEROD_ASSIGN_OR_RETURN(const std::vector<Offer> offers, OffersForNew(job, attach, saves));
  // A job that has been running goes on with the copies that it can get.
  if (offers.size() < job.replicas() && !rolls_back) {
    return Refused("zerod.replicas is ", job.replicas(), ", but only ", offers.size(),
                   offers.size() == 1 ? " daemon" : " daemons",
                   " can take the job, and each copy needs its own; start more, or lower it");
  }
  ZEROD_ASSIGN_OR_RETURN(job,
                         PlaceCopies(job, std::min<size_t>(job.replicas(), offers.size()), offers,
                                     StagingBytes(attach.min_trainers() + offers.size() - 1)));
  return absl::OkStatus();
}

}  // namespace zerod::server
