// What a job puts on record for the next coordinator, and how that one takes it up.
#include <algorithm>

#include "common/checkpoint/lineage.h"
#include "common/checkpoint/names.h"
#include "common/messages.h"
#include "common/status.h"
#include "server/coordinator/job.h"

namespace zerod::server {

absl::StatusOr<std::unique_ptr<Job>> Job::Restore(const v1::StoredJob& stored, Leases leases,
                                                  Context context) {
  const v1::StoredJob::Parked& parked = stored.parked();
  JobSetup setup{.name = stored.name(),
                 .id = parked.stamp().job_id(),
                 .ephemeral = stored.ephemeral(),
                 .spec = parked.spec(),
                 .tier = parked.tier(),
                 .asked_tier = stored.replicas() > 0 ? stored.tier() : parked.tier(),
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
  std::unique_ptr<Job> job(new Job(std::move(setup), std::move(context)));
  job->record_ = {.stamp = parked.stamp(),
                  .progress = parked.progress(),
                  .update_counts = {parked.update_counts().begin(), parked.update_counts().end()},
                  .last_step = parked.last_step(),
                  .description = parked.spec().description(),
                  .damage = FromProto(parked.damage()),
                  .written_term = parked.written_term(),
                  .is_abridged = parked.is_abridged()};
  job->membership_ = Membership(parked.last_member_id());
  job->has_weights_ = true;
  job->last_forced_ = parked.forced_transport();
  job->added_ = TensorSet(parked.unwritten());
  job->TakeUp(stored);
  job->phase_ = Phase::kSuspended;
  job->journal_ = Journal(parked);
  if (parked.is_journaled() || parked.is_live()) {
    job->was_live_ = parked.is_live();
    job->RaiseStamp();
    job->readers_.NumberAfter(job->record_.stamp.term() << 32);
  }
  job->StoreRecord();
  return job;
}

void Job::TakeUp(const v1::StoredJob& stored) {
  cohort_ = Cohort(stored);
  checkpoint_ = stored.checkpoint();
  record_.lineage = stored.lineage();
  if (!stored.has_lineage()) record_.lineage.set_run(checkpoint::RunOfJob(stored.name()));
  record_.has_loaded = stored.has_loaded();
  AwaitReturns(stored.trainers());
}

void Job::Announce(v1::DaemonCommand command) {
  if (setup_.is_journaled) {
    *command.mutable_stamp() = record_.stamp;
    command.set_confirm(true);
    journal_.Add(command, setup_.placement);
    for (size_t shard = 0; shard < setup_.shards.size(); ++shard) {
      if (setup_.shards[shard].is_lost) journal_.Excuse(setup_.DaemonId(shard));
    }
  } else {
    journal_.NoteChange(record_.stamp);
  }
  ToShards(std::move(command));
}

size_t Job::MayReturn() const { return std::max<size_t>(returning_, membership_.members().size()); }

v1::StoredJob Job::Record() const {
  v1::StoredJob stored;
  stored.set_name(name());
  stored.set_id(id());
  stored.set_ephemeral(setup_.ephemeral);
  cohort_.Save(stored);
  stored.set_tier(setup_.asked_tier);
  stored.set_replicas(setup_.replicas());
  *stored.mutable_owner() = owner();
  stored.set_checkpoint(checkpoint_);
  *stored.mutable_lineage() = record_.lineage;
  stored.set_has_loaded(record_.has_loaded);
  stored.set_trainers(MayReturn());
  return stored;
}

v1::StoredJob::Parked Job::ParkedRecord(bool with_setup) const {
  v1::StoredJob::Parked parked;
  *parked.mutable_stamp() = record_.stamp;
  parked.set_tier(setup_.tier);
  parked.mutable_gpus()->Add(setup_.gpus.begin(), setup_.gpus.end());
  if (setup_.tier == v1::TIER_GPU) *parked.mutable_gpu_limits() = setup_.gpu_limits;
  parked.mutable_needs()->Add(setup_.needs.begin(), setup_.needs.end());
  *parked.mutable_progress() = record_.progress;
  *parked.mutable_last_step() = record_.last_step;
  if (!record_.damage.ok()) *parked.mutable_damage() = ToProto(record_.damage);
  parked.mutable_update_counts()->Add(record_.update_counts.begin(), record_.update_counts.end());
  // The next coordinator undoes an open write round.
  *parked.mutable_unwritten() =
      (phase_ == Phase::kWriting ? added_before_round_ : added_).ToProto();
  if (last_forced_.kind_case() != v1::ForcedTransport::KIND_NOT_SET) {
    *parked.mutable_forced_transport() = last_forced_;
  }
  parked.set_written_term(record_.written_term);
  parked.set_is_abridged(record_.is_abridged);
  parked.set_last_member_id(membership_.last_member_id());
  parked.set_is_journaled(setup_.is_journaled);
  parked.set_is_live(phase_ != Phase::kSuspended || was_live_);
  journal_.Save(parked);
  if (!with_setup) return parked;
  *parked.mutable_spec() = setup_.spec;
  parked.mutable_spec()->set_description(record_.description);
  *parked.mutable_placement() = setup_.placement;
  for (const JobSetup::Shard& shard : setup_.shards) {
    v1::StoredJob::Shard& out = *parked.add_shards();
    out.set_chunks(shard.chunks);
    *out.mutable_size() = shard.size;
    out.set_spared_bytes(shard.spared_bytes);
    out.set_is_lost(shard.is_lost);
  }
  return parked;
}

v1::StoredJob Job::WholeRecord() const {
  v1::StoredJob stored = Record();
  *stored.mutable_parked() = ParkedRecord(/*with_setup=*/true);
  return stored;
}

void Job::SetDescription(const std::string& description) {
  if (record_.description == description) return;
  record_.description = description;
  has_new_setup_ = true;  // It goes on record with the spec, and not with every step.
}

void Job::TakeCheckpoint() {
  // Scripts move or remove what they save themselves, so the periodic directory goes first.
  const auto is_periodic = [&](const std::string& path) {
    const std::optional<v1::PeriodicSave>& periodic = cohort_.periodic_save();
    return periodic && checkpoint::IsUnder(path, periodic->directory());
  };
  std::optional<std::string> path = readers_.TakeRestorable();
  if (path && (is_periodic(*path) || !is_periodic(checkpoint_))) checkpoint_ = *std::move(path);
}

void Job::StoreRecord() {
  TakeCheckpoint();
  cohort_.NoteMembers(membership_.members());
  if (!has_weights_) return;
  const size_t trainers = MayReturn();
  const bool is_parked = setup_.is_journaled || journal_.is_unchanged();
  std::string gist = absl::StrCat(cohort_.Edition(), trainers > 0 ? " " : " idle ", checkpoint_,
                                  " ", record_.lineage.run(), record_.has_loaded ? " loaded" : "");
  if (is_parked) {
    absl::StrAppend(&gist, " ", record_.stamp.term(), " ", record_.stamp.attempt(), " ", trainers,
                    was_live_ ? " live" : "", record_.damage.ok() ? "" : " damaged");
    // So a deposed coordinator publishes no checkpoint: that waits for this write, which fails.
    absl::StrAppend(&gist, " ", readers_.publications());
  }
  const bool with_setup = std::exchange(has_new_setup_, false);
  if (std::exchange(stored_, gist) == gist && !(is_parked && with_setup)) return;
  v1::StoredJob stored = Record();
  if (is_parked) {
    *stored.mutable_parked() = ParkedRecord(with_setup || !setup_.is_journaled);
    CopyOrder& copy = outbox_.copies.emplace_back(CopyOrder{.record = stored});
    for (const JobSetup::Shard& shard : setup_.shards) {
      if (shard.daemon != 0) copy.daemons.push_back(shard.daemon);
    }
    const bool is_step = stored.parked().pending().has_update() && !with_setup;
    if (is_step && phase_ != Phase::kSuspended) copy.step_record = outbox_.records.size();
  }
  outbox_.records.emplace_back(name(), std::move(stored));
}

}  // namespace zerod::server
