// The memory that a job takes on a daemon. Placement plans with these figures, and the tier
// allocates by them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/layout.h"
#include "common/protocol.h"

namespace zerod {

// A shard's own record of a chunk.
inline constexpr size_t kChunkRecordBytes = 128;

// A grpc lane has its slots, and as much again in frames that gRPC has received.
inline constexpr size_t kShmLaneFootprintBytes = kLaneBytes;
inline constexpr size_t kGrpcLaneFootprintBytes = 2 * kLaneBytes;
inline constexpr size_t kTrainerFootprintBytes = kLanesPerTrainer * kGrpcLaneFootprintBytes;

// A chunk's arrays lie side by side, each on its own cache lines.
struct ChunkFootprint {
  ChunkFootprint(const Layout& layout, const TensorLayout& tensor, int64_t elements) {
    const auto array_bytes = [&](size_t element_bytes) {
      return AlignUp(static_cast<size_t>(elements) * element_bytes, kPieceAlignmentBytes);
    };
    const size_t own_bytes = array_bytes(SizeBytes(tensor.dtype()));
    if (tensor.trainable()) {
      master_bytes = sum_bytes = slot_bytes = array_bytes(sizeof(float));
      slots = layout.rule().slots_size();
      if (tensor.dtype() != DType::kFloat32) weights_bytes = own_bytes;
    } else {
      master_bytes = own_bytes;
      if (tensor.kind() == v1::TENSOR_KIND_BUFFER) sum_bytes = own_bytes;
    }
  }

  size_t ArrayBytes() const {
    return master_bytes + sum_bytes + slots * slot_bytes + weights_bytes;
  }
  size_t TotalBytes() const { return ArrayBytes() + kChunkRecordBytes; }

  size_t master_bytes = 0;
  size_t sum_bytes = 0;  // the gradient sum, or a buffer's staged value
  size_t slots = 0;
  size_t slot_bytes = 0;
  size_t weights_bytes = 0;  // 0 where the master serves as the weights
};

}  // namespace zerod
