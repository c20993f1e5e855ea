// The `gpu` tier: a shard's state on its daemon's GPUs, and the overflow in main memory.
//
// Pushes, fetches and updates work on it where it is, through a GpuQueue. For all else, Acquire
// lends a copy in pinned memory, and writes it back.
#pragma once

#include <functional>
#include <map>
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

// Acquire makes a batch's other users wait. No work may be queued for the blocks that it writes.
class GpuTier final : public Tier {
 public:
  struct Batch {
    ArrayBytes bytes{};
    uint32_t gpu = 0;  // counted from 1; 0 for main memory
    size_t chunks = 0;
    bool is_incoming = false;  // It comes from another daemon, before BeginInherit.
  };

  // An arena is the memory and the streams that the shard has on one GPU.
  struct Arena {
    std::byte* scratch() const { return records.get(); }
    // A chunk's tiles are the parts of its sum of squares, on the GPU and as last downloaded.
    double* tiles(size_t chunk) const;
    const double* downloaded_tiles(size_t chunk) const {
      return &host_tiles[chunk * kernels::cuda::kTiles];
    }

    Card* card = nullptr;
    size_t chunks = 0;
    uint64_t bytes = kGpuScratchBytes;  // of the state, the records and the scratch area
    MemoryBudget::Reservation reservation;
    gpu::Memory records;
    gpu::Memory placeholder;            // holds the peak's room until BeginInherit
    MemoryBudget::Reservation surplus;  // pays for the peak until EndInherit
    std::span<double> host_tiles;
    absl::Mutex queueing;  // see GpuQueue
    std::unique_ptr<gpu::Stream> stream;
    std::unique_ptr<gpu::Stream> staging_stream;
  };

  // `overflow` has the batches that are on no GPU, and is null if there are none. With a
  // `predecessor` it takes only what it needs beyond that one's memory, until BeginInherit.
  static absl::StatusOr<std::unique_ptr<GpuTier>> Create(
      std::vector<Batch> batches, std::unique_ptr<Tier> overflow, Gpus& gpus,
      std::function<void(const absl::Status&)> on_failure, const GpuTier* predecessor);
  ~GpuTier() override;

  // A tier that replaces a predecessor takes these three steps. The first fails, while that does no
  // harm, if the GPUs lack the memory for the worst moment of the copy. In that copy, batch i of
  // the predecessor is retired after batch `retired_after[i]` of this tier.
  absl::Status PrepareInherit(const GpuTier& predecessor, std::span<const size_t> retired_after);
  // From now on, memory is allocated as it is first acquired, while the predecessor's is retired.
  void BeginInherit(GpuTier& predecessor);
  void EndInherit();

  absl::StatusOr<Loan> Acquire(const Access& access) override;
  void Retire(size_t batch) override;

  // There is an arena for each GPU that a batch names, under the same number.
  std::map<uint32_t, Arena>& arenas() { return arenas_; }
  // Returns null for a batch of the overflow.
  Arena* ArenaOf(size_t batch) const;
  // Returns a GPU that has some of the state and has not failed, or null.
  Card* WorkingCard() const;
  // Returns the addresses of the batch's blocks in its GPU's memory.
  Blocks DeviceBlocks(size_t batch) const;

  // Records the outcome of work on a GPU. An error loses the state, and later calls return it too.
  absl::Status Note(const Arena& arena, const absl::Status& status);

 private:
  // A segment is one allocation on a GPU. Either all of its batches are incoming, or none is.
  struct Segment {
    Arena* arena = nullptr;
    bool is_incoming = false;
    size_t bytes = 0;
    size_t live_batches = 0;
    gpu::Memory memory;
  };
  struct Position {
    size_t segment = 0;
    size_t offset_bytes = 0;
  };

  GpuTier() = default;
  void FormSegments(Gpus& gpus);
  static absl::Status SetUp(Arena& arena, uint64_t inherited_bytes);
  static absl::Status Allocate(Segment& segment);
  absl::Status MapStaging();
  Blocks StagedBlocks(size_t stage) const;
  absl::Status Stage(size_t batch, size_t stage, ArraySet arrays, bool to_gpu);
  void Return(const Access& access) override;

  std::vector<Batch> batches_;
  std::vector<Position> positions_;  // by batch
  std::unique_ptr<Tier> overflow_;
  std::function<void(const absl::Status&)> on_failure_;
  Mapping staging_;
  gpu::Memory pinned_;
  Card* pinner_ = nullptr;
  std::map<uint32_t, Arena> arenas_;
  std::vector<Segment> segments_;

  absl::Mutex mutex_;
  std::array<std::optional<size_t>, kGpuStagedBatches> staged_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod::server
