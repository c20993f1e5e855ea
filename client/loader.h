// Chooses a checkpoint, fits it to a job, and hands out its values piece by piece.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/reading.h"
#include "zerod/checkpoint.h"
#include "zerod/v1/coordinator.pb.h"

namespace zerod::client {

struct LoadTarget {
  const JobMap& job;
  std::function<absl::Status(const ConstView&, const std::string& slot)> put;
  // Asked between pieces, and while the storage keeps the load waiting.
  std::function<absl::Status()> check;
  absl::Duration step_timeout;
  // For a rollback, the job's. Only a checkpoint of its history will do: the one that the options
  // name, or else the newest good one beside it.
  const v1::Lineage* rolls_back = nullptr;
};

class Loader {
 public:
  virtual ~Loader() = default;

  // Chooses and checks what the next Run will take from this process's disk. It is empty if that
  // has no checkpoint. A disk that cannot be read may have the newest, and so counts as that; one
  // with only damage counts as the oldest. The only errors are those of `check`.
  virtual absl::StatusOr<v1::OwnCheckpoint> Offer() = 0;
  // Puts nothing before the whole checkpoint has passed its checksums. What is wrong with the files
  // is in the result; only an error of `put` or `check` is returned as such.
  virtual absl::StatusOr<v1::Loaded> Run() = 0;
};

// Both arguments must outlive it.
std::unique_ptr<Loader> MakeLoader(const LoadOptions& options, const LoadTarget& target);

// Whether a load's error says that the storage failed or hung, and so nothing about what it holds.
bool IsStorageFailure(const absl::Status& error);

}  // namespace zerod::client
