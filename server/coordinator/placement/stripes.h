// A job's placement, taken apart for planning and put together again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "common/footprint.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/placement/candidate.h"

namespace zerod::server {

// Enough for even shards, and few enough that a placement is small whatever the model's size.
inline constexpr uint64_t kStripesPerDaemon = 64;

struct PlannedChunk {
  // Shards are kept even in this measure.
  uint64_t total_bytes() const { return memory_bytes + disk_bytes; }
  // The part of `memory_bytes` that can go to a GPU, and what the chunk then takes there.
  uint64_t state_bytes() const { return memory_bytes - kChunkRecordBytes; }
  uint64_t gpu_bytes() const { return state_bytes() + kGpuChunkRecordBytes; }

  uint32_t memory_bytes = 0;  // if it is not on a GPU
  uint32_t disk_bytes = 0;
  bool may_be_on_gpu = false;
  uint32_t gpu = 0;  // as in Placement.Range
  // The size of its state at `gpu` before this plan. It is empty if `gpu` is yet to be chosen.
  std::optional<uint32_t> placed_bytes;
};

// Consecutive chunks whose copies are on the same shards. The lists are as in Placement.Range.
struct Stripe {
  bool may_be_on_gpu() const { return chunks.front().may_be_on_gpu; }  // it is the same for all
  uint64_t TotalBytes() const;
  bool Leaves(uint32_t shard) const;
  // The shards that have a whole or a filling copy; and those of them whose copy does not leave.
  std::vector<uint32_t> Copies() const;
  std::vector<uint32_t> StayingCopies() const;

  std::span<PlannedChunk> chunks;
  bool is_new = false;          // it has no state yet, so a copy of it is whole at once
  std::vector<uint32_t> whole;  // the primary first
  std::vector<uint32_t> filling;
  std::vector<uint32_t> leaving;
};

// The stripes of a job in forward order, and its shards. Iterators stay valid until Amend.
class Stripes {
 public:
  using Iterator = std::list<Stripe>::iterator;

  // Each candidate on which the job has no shard gets an empty one, after the job's own.
  explicit Stripes(const JobSetup& job, std::span<const Candidate> candidates = {});
  Stripes(const Stripes&) = delete;
  Stripes& operator=(const Stripes&) = delete;

  // Switches to the tensors of `next`. `sources` is as in v1::Amend.
  void Amend(const JobSetup& job, const JobSetup& next, std::span<const int32_t> sources);

  Iterator begin() { return stripes_.begin(); }
  Iterator end() { return stripes_.end(); }
  // Every beginning of this order is spread evenly over the model, so a daemon that gets the first
  // few stripes has work throughout backward and forward.
  std::vector<Iterator> InSpreadOrder();
  // Returns, for each shard, the chunks of which it is the primary, in forward order.
  std::vector<std::vector<PlannedChunk*>> ChunksByPrimary();
  // Whatever follows the stripe's first `count` chunks becomes the next stripe.
  void Split(Iterator stripe, size_t count);

  // Evens out the sizes of the shards' primary copies, as far as their whole copies allow. Returns
  // whether any primary has changed.
  bool ChoosePrimaries();

  // The shards without their chunks: each one's size is its overhead.
  const std::vector<JobSetup::Shard>& empty_shards() const { return shards_; }
  const v1::Endpoint& endpoint(uint32_t shard) const { return endpoints_[shard]; }
  // The shards with the chunks that the stripes give them.
  std::vector<JobSetup::Shard> Shards() const;
  // Sets the job's shards and placement. Shards that have no chunk are left out.
  void WriteTo(JobSetup& job) const;

 private:
  void Cut(const JobSetup& job, const JobSetup& next, std::span<const int32_t> sources);

  const v1::Tier tier_;
  std::vector<JobSetup::Shard> shards_;
  std::vector<v1::Endpoint> endpoints_;
  std::vector<PlannedChunk> chunks_;
  std::list<Stripe> stripes_;
};

}  // namespace zerod::server
