// Which daemon gets which chunks of a job.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/footprint.h"
#include "common/layout.h"
#include "server/coordinator/job_setup.h"
#include "zerod/v1/job.pb.h"

namespace zerod::server {

struct Plan {
  struct Share {
    size_t daemon = 0;  // an index into `free_bytes`
    uint64_t chunks = 0;
    Footprint size;
  };

  // Only daemons that get a chunk.
  std::vector<Share> shares;
  // Their `daemon` is an index into `shares`.
  std::vector<v1::Placement::Run> runs;
};

// Deals stripes of consecutive chunks, so that every daemon has work throughout backward and
// forward. Shares are even, as far as free memory allows. Each daemon keeps `staging_bytes` for
// lanes and buffers. RESOURCE_EXHAUSTED gives the numbers.
absl::StatusOr<Plan> Place(const Layout& layout, v1::Tier tier,
                           std::span<const uint64_t> free_bytes, uint64_t staging_bytes);

// The job as `amend`, which has passed CheckAmend, leaves it. Chunks stay where they are, and new
// ones go to the emptiest of its shards, each of which may grow by its `free_bytes`.
absl::StatusOr<JobSetup> Extend(const JobSetup& job, const v1::Amend& amend, const Layout& layout,
                                std::span<const uint64_t> free_bytes);

}  // namespace zerod::server
