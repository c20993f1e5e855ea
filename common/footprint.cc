#include "common/footprint.h"

#include <algorithm>

#include "common/os/host.h"

namespace zerod {

uint64_t TensorRecordsBytes(const TensorNames& names) {
  const uint64_t covered_bytes = std::min(names.size_bytes, names.count * kShortNameBytes);
  return names.count * kTensorRecordBytes + (names.size_bytes - covered_bytes) * kNameCopies;
}

size_t StoredBytes(const TensorLayout& tensor, ArrayId array, int64_t elements) {
  const kernels::Encoding encoding = ArrayEncoding(tensor, array);
  return encoding == kernels::Encoding::kFloat32 ? elements * SizeBytes(ArrayDType(tensor, array))
                                                 : kernels::EncodedBytes(encoding, elements);
}

ArrayBytes ChunkArrayBytes(const TensorLayout& tensor, int64_t elements) {
  ArrayBytes bytes{};
  for (ArrayId array = kSum; array < EndOfArrays(tensor); ++array) {
    bytes[array] = AlignUp(StoredBytes(tensor, array, elements), kPieceAlignmentBytes);
  }
  if (tensor.kind() == v1::TENSOR_KIND_FROZEN) bytes[kSum] = 0;
  if (ArrayDType(tensor, kMaster) == tensor.dtype()) bytes[kMaster] = 0;
  return bytes;
}

Footprint& Footprint::operator+=(const Footprint& other) {
  memory_bytes += other.memory_bytes;
  disk_bytes += other.disk_bytes;
  cached_bytes += other.cached_bytes;
  return *this;
}

Footprint ChunkFootprint(const TensorLayout& tensor, int64_t elements, v1::Tier tier) {
  const ArrayBytes arrays = ChunkArrayBytes(tensor, elements);
  const bool on_disk = tier == v1::TIER_NVME;
  Footprint footprint{.memory_bytes = kChunkRecordBytes};
  for (ArrayId array = 0; array < kMaxArrays; ++array) {
    (on_disk ? footprint.disk_bytes : footprint.memory_bytes) += arrays[array];
    if (on_disk && IsCached(array)) footprint.cached_bytes += arrays[array];
  }
  return footprint;
}

uint64_t ShardOverheadBytes(const Layout& layout, v1::Tier tier, uint64_t budget_bytes,
                            uint32_t nvme_directories) {
  const size_t buffers = tier == v1::TIER_NVME ? NvmeBuffers(budget_bytes, nvme_directories) : 0;
  return TensorRecordsBytes(layout.names()) + buffers * kFrameBytes +
         (tier == v1::TIER_GPU ? kGpuStagingBytes : 0);
}

uint64_t GpuBuffersBytes(uint64_t budget_bytes) {
  constexpr uint64_t kLeast = 4 * kLaneBytes;
  constexpr uint64_t kMost = 4 * kLaneBuffers * kIpcBufferBytes;
  return std::min(std::clamp(budget_bytes / 16, kLeast, kMost), budget_bytes);
}

size_t NvmeBuffers(uint64_t budget_bytes, uint32_t nvme_directories) {
  // Half are for reading ahead, and the rest must hold all arrays of a batch.
  constexpr uint64_t kFewest = 16;
  constexpr uint64_t kForEachDisk = 64;
  return std::clamp(budget_bytes / 8 / kFrameBytes, kFewest,
                    kForEachDisk * std::max(nvme_directories, 1U));
}

uint64_t HeadroomBytes(uint64_t budget_bytes) {
  return std::clamp<uint64_t>(budget_bytes / 16, kSaveFootprintBytes, 4 * kTrainerFootprintBytes);
}

uint64_t DefaultBudgetBytes(bool saves_memory) {
  return MemoryLimitBytes() / 100 * (saves_memory ? 25 : 80);
}

}  // namespace zerod
