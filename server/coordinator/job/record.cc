#include "server/coordinator/job/record.h"

#include "common/checkpoint/lineage.h"
#include "common/messages.h"
#include "common/status.h"

namespace zerod::server {

v1::StoredJob EncodeRecord(const JobState& state, const RecordInputs& inputs, RecordExtent extent) {
  const JobSetup& setup = inputs.setup;
  v1::StoredJob stored;
  stored.set_name(setup.name);
  stored.set_id(setup.id);
  stored.set_ephemeral(setup.ephemeral);
  inputs.cohort.Save(stored);
  stored.set_tier(setup.asked_tier);
  stored.set_replicas(setup.replicas());
  *stored.mutable_owner() = setup.placement.owner();
  stored.set_checkpoint(state.checkpoint);
  *stored.mutable_lineage() = state.lineage;
  stored.set_has_loaded(state.has_loaded);
  stored.set_trainers(inputs.trainers);
  if (extent == RecordExtent::kRollback) return stored;

  v1::StoredJob::Parked& parked = *stored.mutable_parked();
  *parked.mutable_stamp() = state.stamp;
  parked.set_tier(setup.tier);
  parked.mutable_gpus()->Add(setup.gpus.begin(), setup.gpus.end());
  if (setup.tier == v1::TIER_GPU) *parked.mutable_gpu_limits() = setup.gpu_limits;
  parked.mutable_needs()->Add(setup.needs.begin(), setup.needs.end());
  *parked.mutable_progress() = state.progress;
  *parked.mutable_last_step() = state.last_step;
  if (!state.damage.ok()) *parked.mutable_damage() = ToProto(state.damage);
  parked.mutable_update_counts()->Add(state.update_counts.begin(), state.update_counts.end());
  *parked.mutable_unwritten() = state.unwritten.ToProto();
  if (inputs.forced_transport.kind_case() != v1::ForcedTransport::KIND_NOT_SET) {
    *parked.mutable_forced_transport() = inputs.forced_transport;
  }
  parked.set_written_term(state.written_term);
  parked.set_is_abridged(state.is_abridged);
  parked.set_last_member_id(inputs.last_member_id);
  parked.set_is_journaled(setup.is_journaled);
  parked.set_is_live(inputs.is_live);
  inputs.journal.Save(parked);
  if (extent == RecordExtent::kDelta) return stored;

  *parked.mutable_spec() = setup.spec;
  parked.mutable_spec()->set_description(state.description);
  *parked.mutable_placement() = setup.placement;
  for (const JobSetup::Shard& shard : setup.shards) {
    v1::StoredJob::Shard& out = *parked.add_shards();
    out.set_chunks(shard.chunks);
    *out.mutable_size() = shard.size;
    out.set_spared_bytes(shard.spared_bytes);
    out.set_is_lost(shard.is_lost);
  }
  return stored;
}

absl::StatusOr<JobSetup> DecodeSetup(const v1::StoredJob& stored, Leases leases) {
  const v1::StoredJob::Parked& parked = stored.parked();
  JobSetup setup{.name = stored.name(),
                 .id = parked.stamp().job_id(),
                 .ephemeral = stored.ephemeral(),
                 .spec = parked.spec(),
                 .tier = parked.tier(),
                 .asked_tier = stored.tier(),
                 .gpus = {parked.gpus().begin(), parked.gpus().end()},
                 .gpu_limits = parked.gpu_limits(),
                 .placement = parked.placement(),
                 .leases = leases,
                 .needs = {parked.needs().begin(), parked.needs().end()},
                 .is_durable = true,
                 .is_journaled = parked.is_journaled()};
  ZEROD_ASSIGN_OR_RETURN(setup.layout, Layout::Create(parked.spec()));
  ZEROD_RETURN_IF_ERROR(ChunkOwners::Create(setup.layout, setup.placement).status());
  if (parked.shards_size() != parked.placement().daemons_size() ||
      parked.update_counts_size() != (parked.is_abridged() ? 0 : parked.spec().tensors_size())) {
    return Invalid("its parts do not fit each other");
  }
  for (const v1::StoredJob::Shard& shard : parked.shards()) {
    setup.shards.push_back({.chunks = shard.chunks(),
                            .size = shard.size(),
                            .spared_bytes = shard.spared_bytes(),
                            .is_lost = shard.is_lost()});
  }
  return setup;
}

JobState DecodeState(const v1::StoredJob& stored) {
  const v1::StoredJob::Parked& parked = stored.parked();
  JobState state{.stamp = parked.stamp(),
                 .progress = parked.progress(),
                 .update_counts = {parked.update_counts().begin(), parked.update_counts().end()},
                 .last_step = parked.last_step(),
                 .has_weights = stored.has_parked(),
                 .unwritten = TensorSet(parked.unwritten()),
                 .written_term = parked.written_term(),
                 .description = parked.spec().description(),
                 .damage = FromProto(parked.damage()),
                 .lineage = stored.lineage(),
                 .checkpoint = stored.checkpoint(),
                 .has_loaded = stored.has_loaded(),
                 .is_abridged = parked.is_abridged()};
  if (!stored.has_lineage()) state.lineage.set_run(checkpoint::RunOfJob(stored.name()));
  return state;
}

}  // namespace zerod::server
