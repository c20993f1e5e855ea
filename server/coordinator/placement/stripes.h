// A job's placement, taken apart for planning its copies, and put together again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/footprint.h"
#include "server/coordinator/job_setup.h"

namespace zerod::server {

// Consecutive chunks whose copies are on the same shards. The lists are as in Placement.Range.
struct Stripe {
  bool IsOn(uint32_t shard) const;
  bool Leaves(uint32_t shard) const;
  // The whole and the filling copies, less those that leave.
  std::vector<uint32_t> Staying() const;

  uint64_t chunks = 0;
  Footprint size;
  std::vector<uint32_t> whole;  // the primary first
  std::vector<uint32_t> filling;
  std::vector<uint32_t> leaving;
};

// Finds the range of a job-wide chunk number. The placement outlives it.
class RangeIndex {
 public:
  explicit RangeIndex(const v1::Placement& placement);
  // Null beyond the last range.
  const v1::Placement::Range* Find(int64_t chunk) const;

 private:
  const v1::Placement& placement_;
  std::vector<int64_t> ends_;
};

// Small enough for even shares on so many `daemons`. `range_of` gives null for a chunk that has no
// copy yet.
std::vector<Stripe> CutStripes(
    const Layout& layout, v1::Tier tier, size_t daemons,
    absl::FunctionRef<const v1::Placement::Range*(uint32_t tensor, int64_t index)> range_of);
std::vector<Stripe> CutStripes(const JobSetup& job, size_t daemons);

// The numbers below `count`, in an order of which every beginning is spread evenly. So a daemon
// that gets some stripes has work throughout backward and forward.
std::vector<size_t> SpreadOrder(size_t count);

// Evens out what the shards are primaries of, as far as their whole copies allow.
void ChoosePrimaries(std::vector<Stripe>& stripes, size_t shards);

// Makes the job's ranges of them, and leaves out the shards that have no copy.
void JoinStripes(const std::vector<Stripe>& stripes, JobSetup& job);

}  // namespace zerod::server
