// A reconfiguration that adds or removes a job's tensors, or changes which of them it trains. No
// chunk changes its daemon.
#pragma once

#include "server/coordinator/job/reconfiguration.h"
#include "server/coordinator/job/removals.h"

namespace zerod::server {

class Amendment : public Reconfiguration::Purpose, private JobComponent {
 public:
  Amendment(const JobComponent& job, Attempt& attempt, const Admissions& admissions,
            Removals& removals)
      : JobComponent(job), attempt_(attempt), admissions_(admissions), removals_(removals) {}

  absl::Status OnAmend(Trainer& member, const v1::Amend& amend);
  // Once no member is computing, says whether all have asked for the same.
  absl::Status CheckAgreement() const;

  absl::Status Prepare(Reconfiguration::Plan& plan) override;
  void Switch(const JobSetup& next) override;
  void Finish(const absl::Status& status, const std::set<PeerId>& full) override;

 private:
  struct Proposal {
    v1::Amend amend;
    Layout layout;
    absl::Status disagreement = {};
  };

  Attempt& attempt_;
  const Admissions& admissions_;
  Removals& removals_;
  std::optional<Proposal> proposal_;
};

}  // namespace zerod::server
