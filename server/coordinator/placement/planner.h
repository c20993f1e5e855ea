// Decides which daemons, and which of their GPUs, hold the copies of a job's chunks. These are pure
// functions. Each fails with RESOURCE_EXHAUSTED if there is too little room.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/placement/candidate.h"
#include "server/coordinator/placement/placement.h"
#include "server/coordinator/placement/rebalance.h"
#include "zerod/v1/coordinator.pb.h"

namespace zerod::server {

struct PlacementRequest {
  size_t trainers = 0;
  // Daemons that the trainers cannot reach, or that may not write to `save_directory`, are left out
  // if there are others.
  v1::ForcedTransport forced_transport;
  std::string save_directory;
  // A job that is made anew after a loss goes on with as many copies as it can get.
  bool accepts_fewer_copies = false;
};

// Gives a new job its tier, placement and shards. The candidates depend on the tier and the GPU
// limits, which this may change, so it asks for them as often as it needs.
absl::Status PlaceJob(JobSetup& job, const PlacementRequest& request,
                      absl::FunctionRef<std::vector<Candidate>(const JobSetup&)> candidates_for);

// Returns the job as `amend`, which has passed CheckAmend and has that `layout`, leaves it.
// `limits` are those of its trainers today, and `rooms` are by shard.
absl::StatusOr<JobSetup> ExtendJob(const JobSetup& job, const v1::GpuLimits& limits,
                                   const v1::Amend& amend, const Layout& layout,
                                   const std::vector<Room>& rooms);

// Returns the next move that is due, which may be empty. No copy of the job may be filling.
// `trainers` includes those that are expected to return.
absl::StatusOr<Relocation> RelocateJob(const JobSetup& job, std::span<const Candidate> candidates,
                                       size_t trainers);

}  // namespace zerod::server
