// Decides which trainers may join a job and when they become members, and tells them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/coordinator/job/cohort.h"
#include "server/coordinator/job/context.h"

namespace zerod::server {

class Admissions : private JobComponent {
 public:
  // `earlier` is the record that the job goes on from, or an empty one.
  Admissions(const JobComponent& job, SaveHistory& saves, const v1::StoredJob& earlier)
      : JobComponent(job),
        saves_(saves),
        cohort_(earlier),
        last_forced_(earlier.parked().forced_transport()) {}

  const Cohort& cohort() const { return cohort_; }
  // Returns the transport of the trainer that connected last, since others like it may come.
  const v1::ForcedTransport& last_forced_transport() const { return last_forced_; }
  // Remembers the members' settings, to check joiners against while the members are away.
  void NoteMembers() { cohort_.NoteMembers(membership_.members()); }

  // Adds the peer as a joiner, which waits to be admitted. On an error it is not added.
  absl::Status OnAttach(PeerId peer, const v1::Attach& attach);
  absl::Status OnConnected(Trainer& trainer, const v1::Connected& connected);
  // Fails the launch's joiners now, and its slower trainers when they attach.
  void FailLaunch(const std::string& launch, const absl::Status& why);
  // Sends away the joiners that would resume at another step, or that have missed a write.
  void RefuseOutdated(uint64_t step);

  // These three turn joiners into members, and return them. The caller must then call Welcome.
  std::vector<Trainer*> Admit();
  // Admits only joiners that resume, and only if there are members. Otherwise the open attempt's
  // sums may be those of trainers that were sent away.
  std::vector<Trainer*> AdmitResuming();
  // Call this at an attempt's end, before the ledger has the outcome. It needs `has_room`.
  std::vector<Trainer*> AdmitAtDecision(v1::Outcome outcome, bool has_room);
  void Welcome(const std::vector<Trainer*>& admitted);
  v1::Admitted AdmissionOf(const Trainer& member) const;

 private:
  absl::Status CheckCohort(const v1::Attach& attach);

  SaveHistory& saves_;
  Cohort cohort_;
  v1::ForcedTransport last_forced_;
  // Others have joined the members since the last step. Further joiners wait for the next, since
  // one that failed and came back at once would otherwise make every attempt void.
  bool has_admitted_ = false;
};

}  // namespace zerod::server
