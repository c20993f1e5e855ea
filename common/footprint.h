// What a job takes on a daemon. Placement plans with these figures, the tiers allocate by them, and
// `python -m zerod plan` prints them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "common/access.h"
#include "common/layout.h"
#include "common/protocol.h"

namespace zerod {

using ArrayBytes = std::array<uint32_t, kMaxArrays>;

// Whether the nvme tier keeps the array in memory while there is room: these are the ones that
// every push and fetch touches.
constexpr bool IsCached(ArrayId array) { return array <= kWeights; }

// Returns how many bytes a daemon stores for so many elements of the array.
size_t StoredBytes(const TensorLayout& tensor, ArrayId array, int64_t elements);

// Each array is on its own cache lines. A buffer's staged value takes the place of the sum. Only a
// tensor that is trained in 16 bits stores a master; for any other, the weights are the master.
ArrayBytes ChunkArrayBytes(const TensorLayout& tensor, int64_t elements);

// What a daemon's bookkeeping takes for a chunk, with one snapshot of it, and for a tensor.
inline constexpr size_t kChunkRecordBytes = 768;
inline constexpr size_t kTensorRecordBytes = 1024;
// A name is in the coordinator's and the shard's spec and layout, in the messages that carry those,
// and in what is being saved. A tensor's record covers a name of up to kShortNameBytes.
inline constexpr size_t kNameCopies = 16;
inline constexpr size_t kShortNameBytes = 16;

// Returns what every daemon of a job needs for its bookkeeping of all the tensors.
uint64_t TensorRecordsBytes(const TensorNames& names);

// A lane takes its buffers and a thread. Over gRPC, received frames take as much again.
inline constexpr size_t kShmLaneFootprintBytes = kLaneBytes + (size_t{128} << 10);
inline constexpr size_t kGrpcLaneFootprintBytes = 2 * kLaneBytes;
inline constexpr size_t kTrainerFootprintBytes = kLanesPerTrainer * kGrpcLaneFootprintBytes;
// A daemon's buffers while it writes a checkpoint. A reader's lane takes no more.
inline constexpr size_t kSaveFootprintBytes = kGrpcLaneFootprintBytes;

// The gpu tier. On each GPU a shard has a scratch area, for frames that come from elsewhere, and
// for each chunk the parts of its sum of squares. In main memory it stages a few batches.
inline constexpr size_t kGpuScratchBytes = size_t{8} << 20;
inline constexpr size_t kGpuChunkRecordBytes = 256;
inline constexpr size_t kGpuStagedBatches = 4;
inline constexpr size_t kGpuStagingBytes = kGpuStagedBatches * kMaxArrays * kFrameBytes;

// Returns the part of a GPU's budget that is for lanes' buffers. The rest is for state.
uint64_t GpuBuffersBytes(uint64_t budget_bytes);

struct Footprint {
  Footprint& operator+=(const Footprint& other);

  uint64_t memory_bytes = 0;
  uint64_t disk_bytes = 0;
  // The part of `disk_bytes` that stays in memory if there is room.
  uint64_t cached_bytes = 0;
};

Footprint ChunkFootprint(const TensorLayout& tensor, int64_t elements, v1::Tier tier);

// Returns what a shard needs besides its chunks: its bookkeeping and its tier's buffers.
uint64_t ShardOverheadBytes(const Layout& layout, v1::Tier tier, uint64_t budget_bytes,
                            uint32_t nvme_directories);

// What each of a job's daemons keeps free for its trainers' lanes, and for a save and a reader.
// With replicas, each of its other daemons counts as a trainer: there is a lane in either
// direction.
constexpr uint64_t StagingBytes(uint64_t trainers) {
  return trainers * kTrainerFootprintBytes + 2 * kSaveFootprintBytes;
}

// Returns how many buffers of kFrameBytes a shard of the nvme tier streams through.
size_t NvmeBuffers(uint64_t budget_bytes, uint32_t nvme_directories);

// Returns how much of a budget caches and snapshots must leave free for new jobs and lanes.
uint64_t HeadroomBytes(uint64_t budget_bytes);

// --memory, if it is not given. A job asks for disks because memory is short, and a private daemon
// shares that with its trainers, so it is `saves_memory`.
uint64_t DefaultBudgetBytes(bool saves_memory);

}  // namespace zerod
