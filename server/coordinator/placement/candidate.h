// What the planner knows of the daemons, and the moves that it plans between them.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "server/coordinator/job_setup.h"
#include "zerod/v1/job.pb.h"

namespace zerod::server {

// What no job has claimed on a daemon.
struct Room {
  uint64_t memory_bytes = 0;
  std::vector<uint64_t> gpu_bytes;
};

// A daemon that has chunks of some job, or could take some.
struct Candidate {
  // What it can do for the nccl transport.
  struct Nccl {
    std::string version;
    std::string host_id;
    std::vector<std::string> gpus;  // the UUIDs of those that have not failed
  };

  PeerId daemon = 0;
  v1::Endpoint endpoint;
  std::vector<std::string> checkpoint_roots;
  uint64_t free_bytes = 0;
  uint64_t overhead_bytes = 0;  // the overhead of a shard of that job
  bool is_draining = false;
  std::vector<uint64_t> gpu_bytes = {};  // free on each of its GPUs; 0 if the job may not use it
  Nccl nccl = {};
  std::string boot_id = {};
};

// A plan to move some of a job's chunks.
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
