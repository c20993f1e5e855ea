#include "server/coordinator/job/step_clock.h"

#include <algorithm>
#include <utility>

namespace zerod::server {

void StepClock::Enter(Phase phase, absl::Duration now) {
  if (phase_ != kStopped) open_[phase_] += absl::ToDoubleSeconds(now - since_);
  if (phase_ == kCommit && phase == kCompute) first_seal_.reset();  // The attempt is reopened.
  phase_ = phase == kCompute && first_seal_ ? kStraggle : phase;
  since_ = now;
}

absl::Duration StepClock::NoteSeal(absl::Duration now) {
  const absl::Duration first = first_seal_.value_or(now);
  first_seal_ = first;
  if (phase_ == kCompute) Enter(kStraggle, now);
  return now - first;
}

void StepClock::NoteUpdate(double seconds) {
  if (seconds > open_[kUpdate]) open_[kUpdate] = seconds;
}

void StepClock::NoteSaves(uint64_t count, absl::Duration now) {
  if (std::exchange(saves_, count) != count) saved_at_ = now;
}

void StepClock::Conclude(v1::Outcome outcome, bool had_members, absl::Duration now) {
  const bool is_void = outcome == v1::OUTCOME_VOID;
  Enter(kStopped, now);
  open_[kUpdate] = std::min(open_[kUpdate], open_[kCompute]);
  open_[kCompute] -= open_[kUpdate];
  for (size_t phase = 0; phase < all_.size(); ++phase) all_[phase] += open_[phase];
  if (!is_void) last_ = open_;
  applied_ += outcome == v1::OUTCOME_APPLIED ? 1 : 0;
  skipped_ += outcome == v1::OUTCOME_SKIPPED ? 1 : 0;
  voids_ += is_void && had_members ? 1 : 0;
  open_ = {};
  first_seal_.reset();
}

void StepClock::Describe(v1::JobStatus& status, absl::Duration now) const {
  for (const auto& [seconds, out] : {std::pair{last_, status.mutable_last_step()},
                                     std::pair{all_, status.mutable_all_steps()}}) {
    out->set_update_s(seconds[kUpdate]);
    out->set_compute_s(seconds[kCompute]);
    out->set_straggle_s(seconds[kStraggle]);
    out->set_measure_s(seconds[kMeasure]);
    out->set_commit_s(seconds[kCommit]);
    out->set_other_s(seconds[kOther]);
  }
  status.set_applied_attempts(applied_);
  status.set_skipped_attempts(skipped_);
  status.set_void_attempts(voids_);
  status.set_checkpoint_age_s(absl::ToDoubleSeconds(now - saved_at_));
}

}  // namespace zerod::server
