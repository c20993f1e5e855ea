// How the cluster makes a job: which daemons get it, and on which tier.
#include <algorithm>

#include "common/footprint.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/cluster.h"
#include "server/coordinator/placement/copies.h"
#include "server/coordinator/placement/planner.h"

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
  const PlacementRequest request{.trainers = attach.min_trainers(),
                                 .forced_transport = attach.forced_transport(),
                                 .save_directory = goes_on ? lost->periodic_save().directory() : "",
                                 .accepts_fewer_copies = lost != nullptr};
  ZEROD_RETURN_IF_ERROR(
      PlaceJob(setup, request, [&](const JobSetup& job) { return OffersFor(job); }));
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

}  // namespace zerod::server
