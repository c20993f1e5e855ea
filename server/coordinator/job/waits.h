// Tracks who waits for whom in a job. It enforces the leases and the step timeout, and names the
// awaited in the status.
#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/coordinator/job/recovery.h"
#include "server/coordinator/job/removals.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::server {

class Waits : private JobComponent {
 public:
  Waits(const JobComponent& job, const Attempt& attempt, const Reconfiguration& reconfiguration,
        const Recovery& recovery, Removals& removals)
      : JobComponent(job),
        attempt_(attempt),
        reconfiguration_(reconfiguration),
        recovery_(recovery),
        removals_(removals) {}

  // Removes the trainers whose time has run out. If a member has waited for its whole step timeout,
  // it calls `time_out`, which must end that wait or start it anew.
  void Tick(absl::Duration elapsed, absl::FunctionRef<void(const absl::Status&)> time_out);
  // Removes the members that the others are waiting for.
  void RemoveLate(const absl::Status& why);

  // Names what the job is waiting for, or the first few of them.
  std::string Phrase() const;
  // Adds the trainers to the status, and what they wait for.
  void Describe(v1::JobStatus& status) const;

 private:
  std::vector<Trainer*> StuckPushers() const;
  std::vector<std::string> WaitingFor() const;

  const Attempt& attempt_;
  const Reconfiguration& reconfiguration_;
  const Recovery& recovery_;
  Removals& removals_;
};

}  // namespace zerod::server
