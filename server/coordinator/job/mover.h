// Decides when a job's chunks move, and is the reconfiguration that moves them.
//
// A daemon that gains chunks fetches them while it prepares. With replicas it only makes room, and
// the new copies fill after the move.
#pragma once

#include <set>
#include <utility>

#include "server/coordinator/job/admissions.h"
#include "server/coordinator/job/attempt.h"
#include "server/coordinator/job/reconfiguration.h"
#include "server/coordinator/placement/planner.h"

namespace zerod::server {

class Mover : public Reconfiguration::Purpose, private JobComponent {
 public:
  Mover(const JobComponent& job, const Attempt& attempt, const Admissions& admissions)
      : JobComponent(job), attempt_(attempt), admissions_(admissions) {}

  // Plans again at the next chance, since a better placement may have become possible.
  void MarkDue() { is_due_ = true; }
  bool is_due() const { return is_due_; }
  // Does the same for an operator's request, and forgets the error of any earlier move.
  void Request();
  // Returns the error of the last move, and clears it.
  absl::Status TakeError() { return std::exchange(error_, absl::OkStatus()); }
  // A daemon that has lost a shard of this job gets no other until it has joined anew.
  void Avoid(PeerId daemon) { avoided_.insert(daemon); }
  void StopAvoiding(PeerId daemon) { avoided_.erase(daemon); }
  void Tick(absl::Duration elapsed);

  // Returns the move that should begin now, if any. Call it only between two attempts.
  std::optional<Reconfiguration::Plan> Plan();

  absl::Status Prepare(Reconfiguration::Plan& plan) override;
  void Switch(const JobSetup& next) override;
  void Finish(const absl::Status& status, const std::set<PeerId>& full) override;

 private:
  absl::StatusOr<Relocation> Relocate() const;

  const Attempt& attempt_;
  const Admissions& admissions_;
  bool is_due_ = false;
  absl::Status error_;
  std::set<PeerId> avoided_;
  std::set<PeerId> full_;  // the daemons that lacked room in earlier tries at this move
  absl::Duration since_rebuild_;
};

}  // namespace zerod::server
