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

// Enough for even shares; few enough that a placement is small whatever the model's size.
inline constexpr uint64_t kStripesPerDaemon = 64;

// Stops when `visit` returns false, and then returns false.
template <typename Visit>
bool ForEachChunk(const Layout& layout, v1::Tier tier, const Visit& visit) {
  for (const TensorLayout& tensor : layout.tensors()) {
    for (int64_t chunk = 0; chunk < tensor.chunks(); ++chunk) {
      if (!visit(ChunkFootprint(tensor, tensor.ChunkElements(chunk), tier))) return false;
    }
  }
  return true;
}

Footprint TotalFootprint(const Layout& layout, v1::Tier tier);

// What shares are kept even in.
inline uint64_t Bulk(const Footprint& size) { return size.memory_bytes + size.disk_bytes; }

struct Plan {
  struct Share {
    size_t daemon = 0;  // an index into `free_bytes`
    uint64_t chunks = 0;
    Footprint size;
  };

  // Only daemons that get a chunk.
  std::vector<Share> shares;
  // Their `daemon` is an index into `shares`.
  std::vector<v1::Placement::Range> ranges;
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
