// Which checkpoints, and which saves' files, are a run's own. See zerod.v1.Lineage.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "zerod/v1/job.pb.h"

namespace zerod::checkpoint {

absl::Status CheckLineage(const v1::Lineage& lineage);

// Returns the run of a checkpoint or a job's record that names none, from the job's name.
std::string RunOfJob(const std::string& job);

// Returns the lineage of a new `run` that continues from what `parent` saved at `step`.
v1::Lineage Descend(const v1::Lineage& parent, uint64_t step, std::string run);

// Whether the checkpoint that `run` saved at `step` is part of the lineage's history.
bool IsInHistory(const v1::Lineage& lineage, const std::string& run, uint64_t step);

// Returns 16 hexadecimal digits, of which the first eight are the run's. `unique` has 16 too.
std::string NewSaveId(const v1::Lineage& lineage, const std::string& unique);

enum class Relation { kOwn, kAncestor, kUnrelated };
Relation RelationOfSave(const v1::Lineage& lineage, const std::string& id);

// Returns the tag for a periodic checkpoint whose default tag is taken.
std::string TagOfRun(const std::string& run, uint64_t step);

}  // namespace zerod::checkpoint
