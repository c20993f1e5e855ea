// Which daemons hold the copies of each chunk. One rule serves new jobs, amendments and moves.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/placement/candidate.h"
#include "server/coordinator/placement/stripes.h"

namespace zerod::server {

// Makes one plan. Of the daemons that have room and no copy yet, a stripe's next copy goes to one
// on another host than its other copies; then to one whose GPUs can hold it; then by `Preference`.
// A stripe is split where that daemon's room ends.
class PlanBuilder {
 public:
  // Choosing the emptiest daemon keeps shards even, but may leave too few daemons with room for the
  // last copies. A second try then chooses the one with the most room.
  enum class Preference : uint8_t { kEmptiest, kMostRoom };

  // A shard that would grow by more main memory than its daemon has free.
  struct Shortfall {
    uint32_t shard = 0;
    uint64_t growth_bytes = 0;
  };

  // The job outlives the builder. A daemon that gets its first chunk keeps `staging_bytes` free.
  PlanBuilder(const JobSetup& job, std::span<const Candidate> candidates, uint64_t staging_bytes,
              Preference preference);

  // Switches to the tensors of `next`, for PlaceNew. `sources` is as in v1::Amend. With
  // `obeys_allowances`, what exceeds the GPU allowances of `next` goes to main memory.
  void Amend(const JobSetup& next, std::span<const int32_t> sources, bool obeys_allowances);
  // Gives each new chunk so many copies, which is at most the number of daemons. Unless it returns
  // a shortfall, the plan is ready for WriteTo.
  std::optional<Shortfall> PlaceNew(uint32_t copies);
  void WriteTo(JobSetup& job) const { stripes_.WriteTo(job); }

  // Plans the first step that is due, as RelocateJob describes.
  absl::StatusOr<Relocation> NextMove();

 private:
  // A daemon that has a shard of the job, or could get one.
  struct Daemon {
    bool FitsOnGpus(const PlannedChunk& chunk) const;
    bool Fits(const PlannedChunk& chunk) const;
    // Both count its GPUs as one pool, which AssignGpus divides later.
    int64_t MemoryFor(const PlannedChunk& chunk) const;
    void Claim(const PlannedChunk& chunk);

    uint64_t max_bytes = 0;  // the most main memory that its shard may have
    int64_t free_bytes = 0;  // negative if the plan gives it too much
    uint64_t gpu_free_bytes = 0;
    std::vector<uint64_t> max_gpu_bytes;  // as for AssignGpus
    std::vector<uint64_t> gpu_allowance_bytes;
    // A load is the size of its copies that stay. Chunks that may be on a GPU are evened out among
    // themselves, and so are the others.
    uint64_t gpu_load_bytes = 0;
    uint64_t other_load_bytes = 0;
    bool is_new = false;  // it had no shard before this plan
    bool is_draining = false;
  };
  using Accepts = absl::FunctionRef<bool(uint32_t taker, const PlannedChunk& chunk)>;

  // The steps of a move.
  void DropLeaving();
  void AddMissing();
  absl::Status Drain();
  void MoveOverflow();
  void EvenOut();

  // Gives the best daemon that `accepts` a copy of the stripe, in place of the donor's if there is
  // one. The stripe is split at the first chunk that it does not accept. Returns false if none
  // accepts the first. The second form accepts whatever fits.
  bool AddCopy(Stripes::Iterator stripe, std::optional<uint32_t> donor, Accepts accepts);
  bool AddCopy(Stripes::Iterator stripe, std::optional<uint32_t> donor);
  std::optional<uint32_t> BestTaker(const Stripe& stripe, std::optional<uint32_t> donor,
                                    Accepts accepts);
  // Whether the shard's host has a copy that stays, other than the donor's.
  bool SharesHost(const Stripe& stripe, uint32_t shard, std::optional<uint32_t> donor) const;
  uint64_t& Load(uint32_t shard, const Stripe& stripe);
  void CountLoads();
  // GPUs are chosen only in the shards that have changed.
  void ChoosePrimariesAndGpus();

  const JobSetup& job_;
  const Preference preference_;
  Stripes stripes_;
  std::vector<Daemon> daemons_;  // by shard
  std::set<uint32_t> changed_;
  bool changes_roles_ = false;
};

}  // namespace zerod::server
