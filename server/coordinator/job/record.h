// A job's state, and how it is written to and read from its record, the StoredJob.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor_set.h"
#include "server/coordinator/job/cohort.h"
#include "server/coordinator/job/journal.h"
#include "server/coordinator/job_setup.h"
#include "zerod/v1/state.pb.h"

namespace zerod::server {

// Only the Ledger changes it.
struct JobState {
  bool HasAllValues() const { return has_weights && unwritten.Empty(); }

  v1::Stamp stamp;
  v1::Progress progress;
  std::vector<uint64_t> update_counts;  // by tensor
  v1::LastStep last_step;
  bool has_weights = false;   // Its first write round has ended.
  TensorSet unwritten;        // Tensors that an amendment has added, and nobody has written.
  uint64_t written_term = 0;  // The term in which the last write round ended.
  uint64_t admissions = 0;    // How many trainers this coordinator has admitted.
  // The JobSpec's. It is kept here because it changes without the tensors, and no shard needs it.
  std::string description;
  // Copies were found to differ. Any may be the wrong one, so until a checkpoint is loaded the job
  // takes no step, is not saved, and gives up no copy of its own accord.
  absl::Status damage;
  v1::Lineage lineage;
  std::string checkpoint;   // The one that a rollback goes to, if any.
  bool has_loaded = false;  // It has loaded a checkpoint, or a part of one.
  // See StoredJob.Parked. Such a job takes no shard back. It is only a placeholder, until a daemon
  // brings its copy of the full record.
  bool is_abridged = false;
};

// What the job's other parts add to its record.
struct RecordInputs {
  const JobSetup& setup;
  const Journal& journal;
  const Cohort& cohort;
  const v1::ForcedTransport& forced_transport;
  uint64_t setup_generation = 0;  // It rises whenever `setup` must be written again.
  size_t trainers = 0;            // How many would come back after a restart.
  uint64_t last_member_id = 0;
  uint64_t publications = 0;  // The number of Publish commands that the job has sent.
  bool is_suspended = false;
  bool is_live = true;  // Its shards were not parked by an orderly stop.
};

enum class RecordExtent {
  kRollback,  // What a rollback to the checkpoint needs.
  kDelta,     // That and the shards' state, but not their spec and placement.
  kWhole
};

v1::StoredJob EncodeRecord(const JobState& state, const RecordInputs& inputs, RecordExtent extent);

// `stored` must have `parked`. No shard of the result has a daemon yet.
absl::StatusOr<JobSetup> DecodeSetup(const v1::StoredJob& stored, Leases leases);

// Without `stored.parked`, the result has only what a job keeps when it loses its shards.
JobState DecodeState(const v1::StoredJob& stored);

}  // namespace zerod::server
