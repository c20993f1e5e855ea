// How a job's latest saves have ended.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "server/coordinator/job/save.h"
#include "server/coordinator/outbox.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::server {

class SaveHistory {
 public:
  struct Entry {
    SaveRequest request;
    absl::Status status;
  };

  SaveHistory(std::string job, Outbox& outbox) : job_(std::move(job)), outbox_(outbox) {}

  void Add(const Save& save, const absl::Status& status);
  // `error` says why a save could not remove older checkpoints. It is empty if it could.
  void NotePruning(const std::string& error);
  // The last save of the same checkpoint that members asked for, or null. A late member gets its
  // result.
  Entry* Find(const SaveRequest& request);

  const std::string& last_checkpoint() const { return last_checkpoint_; }
  const absl::Status& last_periodic() const { return last_periodic_; }
  // It is no concern of a new launch.
  void ForgetPeriodicError() { last_periodic_ = absl::OkStatus(); }
  // A periodic save's failure, or that of its pruning, once.
  std::string TakeWarning() { return std::exchange(warning_, {}); }
  // The whole checkpoint that was published since the last call, if any.
  std::optional<std::string> TakeRestorable() { return std::exchange(restorable_, std::nullopt); }
  // How many checkpoints were published.
  uint64_t published() const { return published_; }
  void Describe(v1::JobStatus& status) const;

 private:
  const std::string job_;
  Outbox& outbox_;
  std::deque<Entry> recent_;
  std::string last_checkpoint_;
  uint64_t published_ = 0;
  std::optional<std::string> restorable_;
  absl::Status last_save_;
  absl::Status last_periodic_;
  std::string warning_;
  std::string prune_warning_;
};

}  // namespace zerod::server
