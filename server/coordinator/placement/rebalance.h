// Which chunks move when a daemon joins or is drained.
#pragma once

#include <cstdint>
#include <set>
#include <span>

#include "absl/status/statusor.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/placement/candidate.h"

namespace zerod::server {

struct Relocation {
  bool IsEmpty() const { return changed.empty() && !changes_roles; }

  JobSetup next;
  // The daemons that gain or lose chunks.
  std::set<PeerId> changed;
  // Whether copies change their roles.
  bool changes_roles = false;
  // It only makes the job faster.
  bool can_wait = false;
};

// Draining daemons give all their chunks to the emptiest others. If there are none, daemons that
// have no shard get an even share, as far as they have room, from those that have more. So no
// daemon both gives and takes. A gpu-tier job's chunks go to GPUs, and only a drain sends what
// those cannot hold to main memory. A daemon that joins it first gets what has overflowed.
absl::StatusOr<Relocation> Rebalance(const JobSetup& job, std::span<const Candidate> offers,
                                     uint64_t staging_bytes);

}  // namespace zerod::server
