// Decides which daemons, and which of their GPUs, hold the copies of a job's chunks. These are pure
// functions. Each fails with RESOURCE_EXHAUSTED if there is too little room.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/footprint.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/placement/candidate.h"
#include "zerod/v1/coordinator.pb.h"

namespace zerod::server {

// Returns the size of one copy of all the chunks.
Footprint TotalFootprint(const Layout& layout, v1::Tier tier);

// Returns true unless a transport that a trainer has forced is known not to reach the candidate.
bool Reaches(const v1::ForcedTransport& forced, const Candidate& candidate);

// Adds to an error about too few daemons that this one was left out.
absl::Status WithUnreached(const absl::Status& error, const v1::Endpoint& daemon);

struct PlacementRequest {
  size_t trainers = 0;
  // Daemons that the trainers cannot reach, or that may not write to `save_directory`, are left out
  // if there are others.
  v1::ForcedTransport forced_transport;
  std::string save_directory;
  // A job that is made anew after a loss goes on with as many copies as it can get.
  bool accepts_fewer_copies = false;
};

// Gives a new job its tier, placement and shards. Shards are even as far as room allows, and
// consist of stripes, so that every daemon has work throughout backward and forward. A chunk's
// copies are on different daemons, and on different hosts as far as those have room. State
// overflows to main memory only when all GPUs are full. The candidates depend on the tier and the
// GPU limits, which this may change, so it asks for them more than once.
absl::Status PlaceJob(JobSetup& job, const PlacementRequest& request,
                      absl::FunctionRef<std::vector<Candidate>(const JobSetup&)> candidates_for);

// Returns the job as `amend`, which has passed CheckAmend and has that `layout`, leaves it. New
// chunks go to its shards, for each of which there is one of `rooms`, and no chunk changes its
// daemon. The GPU allowances become those of `limits` if main memory can hold the rest. A chunk
// that outgrows its GPU or the allowance goes to main memory, and one that is unfrozen may go to a
// GPU.
absl::StatusOr<JobSetup> ExtendJob(const JobSetup& job, const v1::GpuLimits& limits,
                                   const v1::Amend& amend, const Layout& layout,
                                   const std::vector<Room>& rooms);

// Plans the first of these steps that has anything to do, for a job in which no copy is filling:
//   1. Copies that have been replaced are dropped.
//   2. Missing copies are added, as far as there is room.
//   3. The copies on draining daemons are replaced. Only this step can fail.
//   4. Copies that share a host go to another, and daemons without a shard get an even part from
//      those that have more. Of a gpu-tier job they get only what their GPUs can hold, and first
//      what has overflowed.
//   5. Chunks move between a daemon's GPUs and its main memory, as ReassignGpus describes.
// With replicas, new copies are filling and none goes before its replacement is whole, so plan
// again after each step. `trainers` includes those that are expected to return.
absl::StatusOr<Relocation> RelocateJob(const JobSetup& job, std::span<const Candidate> candidates,
                                       size_t trainers);

}  // namespace zerod::server
