// What can be done to one chunk. Every argument has been checked by the caller.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "common/access.h"
#include "common/layout.h"
#include "server/tiers/cpu_tier.h"
#include "zerod/box.h"
#include "zerod/optimizer.h"

namespace zerod::server {

// Part of a chunk: a box in the tensor's coordinates, or else all of it.
using Region = std::optional<Box>;

// Pushes may come from many threads. All else relies on the Gate to keep changes apart.
class Chunk {
 public:
  void Bind(uint32_t tensor_id, const TensorLayout& tensor, int64_t index,
            const ChunkArrays& arrays);

  uint32_t tensor_id() const { return tensor_id_; }

  // sum += factor * values. A sum left from an earlier attempt counts as zero.
  void AddGradient(uint64_t attempt, const Region& region, DType dtype, const std::byte* values,
                   float factor);
  // Keeps a buffer's value, unless a lower member sent one in this attempt.
  void StageBuffer(uint64_t attempt, uint64_t member_id, const std::byte* values);

  // The gradient sum's sum of squares, 0 for a buffer, or nothing if the attempt pushed nothing.
  std::optional<float> Measure(uint64_t attempt);

  void Update(uint64_t attempt, const Hyperparameters& hyperparameters, float sum_factor,
              int64_t update_count);
  // Adopts the staged value if it is that member's.
  void CommitBuffer(uint64_t attempt, uint64_t member_id);

  size_t ArrayBytes(ArrayId array) const { return elements() * ElementBytes(array); }
  void Read(ArrayId array, const Region& region, std::byte* out) const;
  void Write(ArrayId array, const Region& region, const std::byte* values);

 private:
  // Calls visit(index in the chunk, index in the region, count).
  template <typename Visit>
  void ForEachRunOf(const Region& region, const Visit& visit) const;
  size_t elements() const { return tensor_->ChunkElements(index_); }
  float* master() const { return reinterpret_cast<float*>(arrays_->master); }
  float* sum() const { return reinterpret_cast<float*>(arrays_->sum); }
  std::byte* Array(ArrayId array) const;
  size_t ElementBytes(ArrayId array) const;
  void WriteNarrowWeights(size_t start, const std::byte* values, size_t count);

  const TensorLayout* tensor_ = nullptr;
  const ChunkArrays* arrays_ = nullptr;
  int64_t index_ = 0;
  uint32_t tensor_id_ = 0;

  absl::Mutex mutex_;
  uint64_t attempt_ ABSL_GUARDED_BY(mutex_) = 0;  // that the sum belongs to; attempts start at 1
  uint64_t staged_by_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<float> squares_ ABSL_GUARDED_BY(mutex_);  // if known
};

}  // namespace zerod::server
