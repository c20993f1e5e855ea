// The `gpu` tier: a shard's state on its daemon's GPUs, and the overflow in main memory.
//
// Pushes, fetches and updates work on it where it is, through a GpuQueue. For all else, Acquire
// lends a copy in pinned memory, and writes it back.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/os/mapping.h"
#include "server/tiers/gpus.h"
#include "server/tiers/tier.h"

namespace zerod::server {

// Acquire makes a batch's other users wait. Nothing may be queued for the blocks that it writes.
class GpuTier final : public Tier {
 public:
  struct Batch {
    PlaneBytes bytes{};
    uint32_t gpu = 0;  // as in Placement.Run
    size_t chunks = 0;
    bool arrives = false;  // from another daemon, and so is written before Succeed
  };

  // What the shard has on one GPU.
  struct Share {
    std::byte* scratch() const { return records.get(); }
    double* tiles(size_t chunk) const;

    Card* card = nullptr;
    size_t chunks = 0;
    uint64_t bytes = 0;  // all told
    MemoryBudget::Reservation reservation;
    gpu::Memory records;
    gpu::Memory ballast;                // until Succeed
    MemoryBudget::Reservation passage;  // until ReplaceShard
    // Where the tiles are downloaded to.
    std::span<double> host_tiles;
    absl::Mutex queueing;  // see GpuQueue
    std::unique_ptr<gpu::Stream> stream;
    std::unique_ptr<gpu::Stream> staging_stream;
  };

  // `overflow` has the batches that are on no GPU, and is null if there are none. With a
  // `predecessor` it takes only what it needs beyond that one's memory, until Succeed.
  static absl::StatusOr<std::unique_ptr<GpuTier>> Create(
      std::vector<Batch> batches, std::unique_ptr<Tier> overflow, Gpus& gpus,
      std::function<void(const absl::Status&)> on_failure, const GpuTier* predecessor);
  ~GpuTier() override;

  // Before Succeed: fails if the GPUs lack the memory that it will need at the worst moment, while
  // that does no harm. Batch i of the predecessor is retired after batch `retired_after[i]`.
  absl::Status Rehearse(const GpuTier& predecessor, std::span<const size_t> retired_after);
  // From now on the rest of its memory is allocated as it is first acquired, while the other's is
  // retired.
  void Succeed(GpuTier& predecessor);
  void ReplaceShard();

  absl::StatusOr<Hold> Acquire(const Access& access) override;
  void Retire(size_t batch) override;

  // By GPU, from 0. Null where it has nothing.
  std::span<const std::unique_ptr<Share>> shares() const { return shares_; }
  // Null for the overflow.
  Share* ShareOf(size_t batch) const;
  // In the memory of that GPU.
  Blocks DeviceBlocks(size_t batch) const;

  // Takes the outcome of work on a GPU. Any error there loses the state, now and for later calls.
  absl::Status Note(const Share& share, const absl::Status& status);

 private:
  // Batches of one GPU that all arrive, or none of which do, in one allocation.
  struct Segment {
    uint32_t gpu = 0;
    bool arrives = false;
    size_t bytes = 0;
    size_t live_batches = 0;
    gpu::Memory memory;
  };
  struct Position {
    size_t segment = 0;
    size_t offset_bytes = 0;
  };

  GpuTier() = default;
  void Cut(Gpus& gpus);
  absl::Status SetUp(Share& share, uint32_t gpu, const GpuTier* predecessor);
  absl::Status Allocate(Segment& segment);
  absl::Status MapStaging();
  Blocks StagedBlocks(size_t stage) const;
  absl::Status Stage(size_t batch, size_t stage, PlaneSet planes, bool to_gpu);
  void Return(const Access& access) override;

  std::vector<Batch> batches_;
  std::vector<Position> positions_;  // by batch
  std::unique_ptr<Tier> overflow_;
  std::function<void(const absl::Status&)> on_failure_;
  Mapping staging_;
  gpu::Memory pinned_;
  Card* pinner_ = nullptr;
  std::vector<std::unique_ptr<Share>> shares_;
  std::vector<Segment> segments_;

  absl::Mutex mutex_;
  std::array<std::optional<size_t>, kGpuStagedBatches> staged_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod::server
