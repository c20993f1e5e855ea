#include "server/coordinator/job/ledger.h"

#include "common/checkpoint/lineage.h"
#include "common/checkpoint/names.h"

namespace zerod::server {

Ledger::Ledger(const JobSetup& setup, const v1::StoredJob& earlier, const NewId& new_id,
               Outbox& outbox)
    : job_(setup.name), new_id_(new_id), outbox_(outbox), state_(DecodeState(earlier)) {
  if (earlier.name().empty()) state_.lineage.set_run(new_id_());
  if (state_.has_weights) {
    // The last coordinator may have used this stamp for more than the record shows.
    if (setup.is_journaled || earlier.parked().is_live()) RaiseStamp();
    return;
  }
  state_.stamp.set_job_id(setup.id);
  state_.stamp.set_term(1);
  state_.update_counts.resize(setup.layout.tensors().size());
  state_.description = setup.spec.description();
}

void Ledger::RaiseStamp() {
  RaiseTerm();
  RaiseAttempt();
}

void Ledger::CountStep(const Verdict& verdict, uint32_t trainers) {
  v1::Progress& progress = state_.progress;
  progress.set_step(progress.step() + 1);
  if (verdict.outcome == v1::OUTCOME_SKIPPED)
    progress.set_skipped_steps(progress.skipped_steps() + 1);
  progress.set_last_outcome(verdict.outcome);
  progress.set_client_state(verdict.commit.client_state());
  state_.stamp.set_step(progress.step());
  state_.last_step.set_attempt(state_.stamp.attempt());
  state_.last_step.set_grad_norm(verdict.grad_norm);
  state_.last_step.set_trainers(trainers);
  for (const uint32_t tensor : verdict.changed.Ids()) ++state_.update_counts[tensor];
  if (!verdict.commit.description().empty()) SetDescription(verdict.commit.description());
}

void Ledger::SetClientState(const std::string& client_state) {
  state_.progress.set_client_state(client_state);
  state_.progress.clear_last_outcome();
}

void Ledger::Restate(const std::string& client_state) {
  if (state_.progress.last_outcome() == v1::OUTCOME_UNSPECIFIED) return;
  state_.progress.set_client_state(client_state);
}

void Ledger::SetDescription(const std::string& description) {
  if (state_.description == description) return;
  state_.description = description;
  ++description_generation_;
}

void Ledger::SetUpdateCounts(const std::map<uint32_t, uint64_t>& by_tensor) {
  for (const auto& [tensor, count] : by_tensor) state_.update_counts[tensor] = count;
}

void Ledger::FinishWrite(const TensorSet& written, const std::optional<v1::Loaded>& loaded) {
  state_.written_term = state_.stamp.term();
  state_.unwritten.Remove(written);
  if (loaded && loaded->path().empty()) return;  // The load found nothing, or failed.
  if (loaded) TakeLoaded(*loaded);
  state_.has_weights = true;
}

void Ledger::TakeLoaded(const v1::Loaded& loaded) {
  const v1::Ledger& saved = loaded.ledger();
  if (loaded.takes_progress()) state_.progress = saved.progress();
  state_.stamp.set_step(state_.progress.step());
  state_.has_loaded = true;
  const std::vector<uint32_t> tensors = TensorSet(loaded.tensors()).Ids();
  const bool has_counts = !saved.update_counts().empty();
  for (const uint32_t tensor : tensors) {
    if (has_counts) state_.update_counts[tensor] = saved.update_counts(static_cast<int>(tensor));
  }
  const bool is_whole = has_counts && tensors.size() == state_.update_counts.size();
  if (is_whole) state_.damage = absl::OkStatus();
  if (loaded.is_foreign()) {
    ForgetCheckpoint();
    state_.lineage.Clear();
    state_.lineage.set_run(new_id_());
  } else if (loaded.takes_progress() && is_whole) {
    state_.checkpoint = loaded.path();
    // A job without weights is rolling back, after which the same run goes on.
    if (!state_.has_weights) return;
    state_.lineage = checkpoint::Descend(saved.lineage(), state_.progress.step(), new_id_());
  }
}

void Ledger::Amend(const v1::Amend& amend, const Layout& before, const Layout& after) {
  const std::vector<uint64_t> counts = std::exchange(state_.update_counts, {});
  for (const int32_t source : amend.sources()) {
    const size_t id = state_.update_counts.size();
    if (source < 0) state_.unwritten.Add(id);
    const TensorLayout& tensor = after.tensors()[id];
    const bool starts_afresh = source < 0 || tensor.kind() == v1::TENSOR_KIND_FROZEN ||
                               tensor.rule().name != before.tensors()[source].rule().name;
    state_.update_counts.push_back(starts_afresh ? 0 : counts[source]);
  }
  SetDescription(amend.spec().description());
  RaiseStamp();
  if (!state_.checkpoint.empty()) ForgetCheckpoint();  // The checkpoint has other tensors.
}

void Ledger::ForgetCheckpoint() {
  state_.checkpoint.clear();
  has_lost_checkpoint_ = true;
}

void Ledger::NoteCheckpoint(std::string path, const std::optional<v1::PeriodicSave>& periodic) {
  const auto is_periodic = [&](const std::string& checkpoint) {
    return periodic && checkpoint::IsUnder(checkpoint, periodic->directory());
  };
  if (is_periodic(path) || !is_periodic(state_.checkpoint)) state_.checkpoint = std::move(path);
}

Ledger::Revision Ledger::RevisionOf(const RecordInputs& inputs) const {
  Revision revision{inputs.cohort.generation(), state_.checkpoint, state_.lineage.run(),
                    inputs.trainers > 0, state_.has_loaded};
  if (inputs.setup.is_journaled || inputs.journal.is_unchanged()) {
    revision.shards = {state_.stamp.term(), state_.stamp.attempt(), inputs.trainers,
                       inputs.publications, inputs.is_live,         !state_.damage.ok()};
  }
  return revision;
}

void Ledger::Store(const RecordInputs& inputs) {
  if (!state_.has_weights) return;
  Revision revision = RevisionOf(inputs);
  const bool has_shards = revision.shards.has_value();
  const uint64_t generation = inputs.setup_generation + description_generation_;
  const bool has_new_setup = std::exchange(stored_generation_, generation) != generation;
  if (stored_ == revision && !(has_shards && has_new_setup)) return;
  stored_ = std::move(revision);
  using enum RecordExtent;
  const bool is_delta = inputs.setup.is_journaled && !has_new_setup;
  v1::StoredJob record = EncodeRecord(state_, inputs,
                                      is_delta     ? kDelta
                                      : has_shards ? kWhole
                                                   : kRollback);
  if (has_shards) {
    CopyOrder& copy = outbox_.copies.emplace_back(CopyOrder{.record = record});
    for (const JobSetup::Shard& shard : inputs.setup.shards) {
      if (shard.daemon != 0) copy.daemons.push_back(shard.daemon);
    }
    if (is_delta && record.parked().pending().has_update() && !inputs.is_suspended) {
      copy.step_record = outbox_.records.size();
    }
  }
  outbox_.records.emplace_back(job_, std::move(record));
}

void Ledger::StoreRollbackRecord(const RecordInputs& inputs) {
  rollback_record_ = EncodeRecord(state_, inputs, RecordExtent::kRollback);
  outbox_.records.emplace_back(job_, rollback_record_);
}

void Ledger::Close() {
  if (stored_ && !rollback_record_) outbox_.records.emplace_back(job_, std::nullopt);
}

}  // namespace zerod::server
