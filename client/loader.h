// Chooses a checkpoint, fits it to a job, and hands out its values piece by piece.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "client/reading.h"
#include "zerod/checkpoint.h"
#include "zerod/v1/coordinator.pb.h"

namespace zerod::client {

struct LoadTarget {
  const JobMap& job;
  std::function<absl::Status(const ConstView&, const std::string& slot)> put;
  // Asked between pieces.
  std::function<absl::Status()> check;
  // For a rollback, the job's. Only a checkpoint of its history will do: the one that the options
  // name, or else the newest good one beside it.
  const v1::Lineage* rolls_back = nullptr;
};

// Puts nothing before the whole checkpoint has passed its checksums. What is wrong with the files
// is in the result; only an error of `put` or `check` is returned as such.
absl::StatusOr<v1::Loaded> LoadCheckpoint(const LoadOptions& options, const LoadTarget& target);

// What a load would take from this process's disk, judged by the manifests alone. It is empty if
// that has none. One that cannot be read may be the newest, and so counts as that.
v1::OwnCheckpoint FindOwnCheckpoint(const LoadOptions& options, const LoadTarget& target);

}  // namespace zerod::client
