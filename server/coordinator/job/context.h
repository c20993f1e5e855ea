// What a job needs of its cluster, which outlives it.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/coordinator/job/membership.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/outbox.h"
#include "server/coordinator/placement/candidate.h"

namespace zerod::server {

struct JobContext {
  FailedLaunches& failed_launches;
  Outbox& outbox;
  NewId new_id;
  std::function<Room(PeerId daemon)> room_on;
  std::function<std::vector<Candidate>(const JobSetup&)> candidates_for;
  // Returns the time. Only the status depends on it.
  std::function<absl::Duration()> now;
  // Whether etcd knows the daemon to be running. It returns nothing without etcd.
  std::function<std::optional<bool>(const std::string& daemon_id)> is_registered;
};

}  // namespace zerod::server
