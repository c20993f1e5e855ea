// Which trainers may come to a job, when they become members, and what they are told.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/coordinator/job/cohort.h"
#include "server/coordinator/job/context.h"
#include "server/coordinator/job/ledger.h"
#include "server/coordinator/job/membership.h"
#include "server/coordinator/job/readers.h"
#include "server/coordinator/job/shard_set.h"

namespace zerod::server {

class Admissions {
 public:
  // `earlier` is the record that the job goes on from, or an empty one.
  Admissions(const v1::StoredJob& earlier, const JobContext& context, Ledger& ledger,
             ShardSet& shards, Membership& membership, Readers& readers, SaveHistory& saves)
      : context_(context),
        ledger_(ledger),
        shards_(shards),
        membership_(membership),
        readers_(readers),
        saves_(saves),
        cohort_(earlier),
        last_forced_(earlier.parked().forced_transport()) {}

  const Cohort& cohort() const { return cohort_; }
  // That of the trainer that connected last. Others like it may come.
  const v1::ForcedTransport& last_forced_transport() const { return last_forced_; }
  // Keeps the members' settings, for when they are away.
  void NoteMembers() { cohort_.NoteMembers(membership_.members()); }

  // Makes a joiner of the peer. On an error it is not part of the job.
  absl::Status OnAttach(PeerId peer, const v1::Attach& attach);
  absl::Status OnConnected(Trainer& trainer, const v1::Connected& connected);
  // Its joiners get the error now, and its slower trainers when they come.
  void FailLaunch(const std::string& launch, const absl::Status& why);
  // Sends away the joiners that would resume at another step, or that have missed a write.
  void RefuseOutdated(uint64_t step);

  // These three make members of joiners, and return them. Welcome must follow.
  std::vector<Trainer*> Admit();
  // Only those that resume, and only beside members: otherwise the open attempt's sums may be those
  // of trainers that were sent away.
  std::vector<Trainer*> AdmitResuming();
  // For the end of an attempt, before the ledger has its outcome. Without `has_room` it admits
  // none.
  std::vector<Trainer*> AdmitAtDecision(v1::Outcome outcome, bool has_room);
  void Welcome(const std::vector<Trainer*>& admitted);
  v1::Admitted AdmissionOf(const Trainer& member) const;

 private:
  absl::Status CheckCohort(const v1::Attach& attach);

  const JobContext& context_;
  Ledger& ledger_;
  ShardSet& shards_;
  Membership& membership_;
  Readers& readers_;
  SaveHistory& saves_;
  const JobState& state_ = ledger_.state();
  const JobSetup& setup_ = shards_.setup();
  Cohort cohort_;
  v1::ForcedTransport last_forced_;
  // Others have joined the members since the last step. Further joiners wait for the next, since
  // one that failed and came back at once would otherwise make every attempt void.
  bool has_admitted_ = false;
};

}  // namespace zerod::server
