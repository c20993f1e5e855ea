// Hashes of the weights that were fetched, to notice later changes without keeping a copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/chunk_view.h"
#include "common/gpu/runtime.h"
#include "common/os/mapping.h"
#include "zerod/device.h"

namespace zerod::client {

// All chunk views are contiguous. A CUDA GPU hashes its own; those of another device are hashed in
// main memory. Several threads may use it at once, as long as they name different chunks.
class Fingerprints {
 public:
  // `device` may be null.
  Fingerprints(int64_t chunks, std::shared_ptr<Device> device)
      : hashes_(chunks), device_(std::move(device)) {}

  // Whether Note is enough for such a chunk view.
  bool TakesNotes(const ChunkView& part) const { return !part.on_device || !device_->cuda(); }
  // `values` are a copy of the chunk view's, in main memory.
  void Note(const ChunkView& part, const std::byte* values);

  // There is one for each chunk. They are handed on when new lanes replace these.
  std::vector<uint64_t>& hashes() { return hashes_; }

  absl::Status Record(std::span<const ChunkView> parts);
  // Returns the tensors of the chunk views that differ from what was recorded, each once.
  absl::StatusOr<std::vector<uint32_t>> Differing(std::span<const ChunkView> parts);

 private:
  absl::StatusOr<std::vector<uint64_t>> HashAll(std::span<const ChunkView> parts);
  // Both are for chunk views on the device, and write one hash for each.
  absl::Status HashOnGpu(std::span<const ChunkView> parts, uint64_t* hashes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status HashStaged(std::span<const ChunkView> parts, uint64_t* hashes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::vector<uint64_t> hashes_;
  const std::shared_ptr<Device> device_;
  absl::Mutex mutex_;
  // These are made when they are first needed.
  Mapping staging_ ABSL_GUARDED_BY(mutex_);
  gpu::Memory pinned_ ABSL_GUARDED_BY(mutex_);
  gpu::Memory gpu_hashes_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<gpu::Stream> stream_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod::client
