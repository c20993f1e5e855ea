// The results of a job's latest saves.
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
  // Returns the last save of that checkpoint which members asked for, or null. Late members use it.
  Entry* Find(const SaveRequest& request);

  const std::string& last_checkpoint() const { return last_checkpoint_; }
  const absl::Status& last_periodic() const { return last_periodic_; }
  // Call this when a new launch takes the job over.
  void ForgetPeriodicError() { last_periodic_ = absl::OkStatus(); }
  // Returns the failure of a periodic save or of its pruning, and clears it.
  std::string TakeWarning() { return std::exchange(warning_, {}); }
  // Returns the whole checkpoint that was published since the last call, if any.
  std::optional<std::string> TakeRestorable() { return std::exchange(restorable_, std::nullopt); }
  // Counts the checkpoints that were published.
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
