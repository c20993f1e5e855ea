// Removes a trainer that leaves or is lost, and updates the open attempt, its team and its launch.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "server/coordinator/job/admissions.h"
#include "server/coordinator/job/attempt.h"

namespace zerod::server {

class Removals : private JobComponent {
 public:
  Removals(const JobComponent& job, Admissions& admissions, Attempt& attempt)
      : JobComponent(job), admissions_(admissions), attempt_(attempt) {}

  // Erases the trainer, unless there is an error. The caller answers it, and ends its stream.
  absl::Status OnLeave(Trainer& trainer, const v1::Leave& leave, bool in_open_attempt);
  // Removes the trainer, and ends its stream with `why`.
  void Remove(Trainer& trainer, const absl::Status& why);
  // Handles a member whose team is broken. It is dropped, with `code`, if the job has other
  // members. Otherwise it stays so that it can save, and its seal is rejected at once, since its
  // teammates may never seal.
  void Exclude(Trainer& member, absl::StatusCode code = absl::StatusCode::kUnavailable);

 private:
  // Tells the teammates of a member that it is gone.
  void BreakTeam(const Trainer& member, const std::string& loss);

  Admissions& admissions_;
  Attempt& attempt_;
};

}  // namespace zerod::server
