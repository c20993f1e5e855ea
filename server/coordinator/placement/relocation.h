// A plan to move some of a job's chunks.
#pragma once

#include <set>

#include "server/coordinator/job_setup.h"

namespace zerod::server {

struct Relocation {
  bool IsEmpty() const { return changed.empty() && !changes_roles; }

  // The job after the move. It means nothing if the plan is empty.
  JobSetup next;
  // The daemons whose shards change.
  std::set<PeerId> changed;
  // Whether copies change their roles, as when a backup becomes the primary.
  bool changes_roles = false;
  // Whether the move only makes the job faster.
  bool can_wait = false;
};

}  // namespace zerod::server
