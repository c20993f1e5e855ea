// The only writer of a job's stamp, progress and record.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "server/coordinator/job/record.h"
#include "server/coordinator/job/verdict.h"
#include "server/coordinator/outbox.h"

namespace zerod::server {

class Ledger {
 public:
  // `earlier` is empty for a new job. If it has `parked`, the job goes on from there; otherwise the
  // job takes the place of one that has lost its shards. `new_id` names runs.
  Ledger(const JobSetup& setup, const v1::StoredJob& earlier, const NewId& new_id, Outbox& outbox);

  const JobState& state() const { return state_; }

  // Fences off every frame that was sent so far.
  void RaiseTerm() { state_.stamp.set_term(state_.stamp.term() + 1); }
  // Also drops every gradient that was pushed so far.
  void RaiseAttempt() { state_.stamp.set_attempt(state_.stamp.attempt() + 1); }
  void RaiseStamp();

  // Counts the open attempt as an applied or skipped step, which had the gradients of so many
  // trainers. The caller raises the attempt afterwards.
  void CountStep(const Verdict& verdict, uint32_t trainers);
  void CountAdmissions(size_t trainers) { state_.admissions += trainers; }
  // Replaces the state that was committed with the last step.
  void SetClientState(const std::string& client_state);
  // The same, with a state that is still from before the step's outcome was known. It does nothing
  // after SetClientState.
  void Restate(const std::string& client_state);
  void SetDescription(const std::string& description);
  void MarkDamaged(const absl::Status& damage) { state_.damage = damage; }

  void SetUpdateCounts(const std::map<uint32_t, uint64_t>& by_tensor);
  // Records the end of a write round. `loaded` is the result of its load, if it had one.
  void FinishWrite(const TensorSet& written, const std::optional<v1::Loaded>& loaded);
  // Records that the job's tensors are now those of `layout`.
  void Amend(const v1::Amend& amend, const Layout& before, const Layout& after);

  // Records that a whole checkpoint was published. Scripts move or remove what they save
  // themselves, so a rollback prefers one in the directory of the `periodic` saves.
  void NoteCheckpoint(std::string path, const std::optional<v1::PeriodicSave>& periodic);
  // Whether the job's checkpoint has become unusable since the last call, and it has no new one.
  bool TakeCheckpointLoss() {
    return std::exchange(has_lost_checkpoint_, false) && state_.checkpoint.empty();
  }

  // Puts the record in the outbox, if anything that a restart needs has changed.
  void Store(const RecordInputs& inputs);
  // Stores the record that a rollback needs, once the shards are lost. It outlives the job.
  void StoreRollbackRecord(const RecordInputs& inputs);
  const std::optional<v1::StoredJob>& rollback_record() const { return rollback_record_; }
  // Removes the record of a job that has ended, unless a rollback needs it.
  void Close();

 private:
  // Two records with the same revision and generation agree in all that a restart needs.
  struct Revision {
    struct OfShards {
      bool operator==(const OfShards&) const = default;

      uint64_t term = 0;
      uint64_t attempt = 0;
      size_t trainers = 0;
      // Counting these forces a write before each publication. A deposed coordinator fails it.
      uint64_t publications = 0;
      bool is_live = false;
      bool is_damaged = false;
    };
    bool operator==(const Revision&) const = default;

    Cohort::Generation cohort;
    std::string checkpoint;
    std::string run;
    bool has_trainers = false;
    bool has_loaded = false;
    std::optional<OfShards> shards;  // only while the shards' state is recorded
  };

  void TakeLoaded(const v1::Loaded& loaded);
  void ForgetCheckpoint();
  Revision RevisionOf(const RecordInputs& inputs) const;

  const std::string job_;
  const NewId& new_id_;
  Outbox& outbox_;
  JobState state_;
  bool has_lost_checkpoint_ = false;
  uint64_t description_generation_ = 0;
  std::optional<Revision> stored_;
  std::optional<uint64_t> stored_generation_;  // the setup's plus the description's
  std::optional<v1::StoredJob> rollback_record_;
};

}  // namespace zerod::server
