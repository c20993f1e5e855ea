// Measures where a job's time goes. That is only reported: no decision depends on it.
#pragma once

#include <array>
#include <optional>

#include "absl/time/time.h"
#include "zerod/v1/admin.pb.h"
#include "zerod/v1/coordinator.pb.h"

namespace zerod::server {

// Times count from any fixed moment. StepTimes of admin.proto defines the phases.
class StepClock {
 public:
  enum Phase { kUpdate, kCompute, kStraggle, kMeasure, kCommit, kOther, kStopped };

  explicit StepClock(absl::Duration now) : since_(now), saved_at_(now) {}

  void Enter(Phase phase, absl::Duration now);
  // Returns how long after the attempt's first seal this one has come.
  absl::Duration NoteSeal(absl::Duration now);
  // Records the time of one shard's update, which ran at the start of the open attempt.
  void NoteUpdate(double seconds);
  // `count` is the number of checkpoints that the job has published so far.
  void NoteSaves(uint64_t count, absl::Duration now);
  void Conclude(v1::Outcome outcome, bool had_members, absl::Duration now);

  void Describe(v1::JobStatus& status, absl::Duration now) const;

 private:
  using Seconds = std::array<double, kStopped>;

  Phase phase_ = kStopped;
  absl::Duration since_;
  std::optional<absl::Duration> first_seal_;
  Seconds open_{};
  Seconds last_{};
  Seconds all_{};
  uint64_t applied_ = 0;
  uint64_t skipped_ = 0;
  uint64_t voids_ = 0;
  uint64_t saves_ = 0;
  absl::Duration saved_at_;
};

}  // namespace zerod::server
