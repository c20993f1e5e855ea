#include "server/shard/chunk.h"

#include <cstring>

#include "common/box_math.h"
#include "kernels/kernels.h"

namespace zerod::server {

static_assert(sizeof(Chunk) + sizeof(ChunkArrays) <= kChunkRecordBytes);

void Chunk::Bind(uint32_t tensor_id, const TensorLayout& tensor, int64_t index,
                 const ChunkArrays& arrays) {
  tensor_id_ = tensor_id;
  tensor_ = &tensor;
  index_ = index;
  arrays_ = &arrays;
}

template <typename Visit>
void Chunk::ForEachRunOf(const Region& region, const Visit& visit) const {
  if (!region) return visit(0, 0, elements());
  ForEachRun(tensor_->ChunkBox(index_), *region, visit);
}

void Chunk::AddGradient(uint64_t attempt, const Region& region, DType dtype,
                        const std::byte* values, float factor) {
  using kernels::SumMode;
  absl::MutexLock lock(&mutex_);
  const bool first = std::exchange(attempt_, attempt) != attempt;
  if (!region) {
    squares_ = kernels::Accumulate(first ? SumMode::kStart : SumMode::kAdd, dtype, values, factor,
                                   sum(), elements());
    return;
  }
  if (first) std::memset(sum(), 0, elements() * sizeof(float));
  squares_.reset();
  ForEachRunOf(region, [&](size_t start, size_t done, size_t count) {
    kernels::Accumulate(SumMode::kAdd, dtype, values + done * SizeBytes(dtype), factor,
                        sum() + start, count);
  });
}

void Chunk::StageBuffer(uint64_t attempt, uint64_t member_id, const std::byte* values) {
  absl::MutexLock lock(&mutex_);
  if (attempt_ == attempt && staged_by_ < member_id) return;
  attempt_ = attempt;
  staged_by_ = member_id;
  std::memcpy(arrays_->sum, values, ArrayBytes(kWeights));
}

std::optional<float> Chunk::Measure(uint64_t attempt) {
  absl::MutexLock lock(&mutex_);
  if (attempt_ != attempt) return std::nullopt;
  if (!tensor_->trainable()) return 0;
  if (!squares_) squares_ = kernels::SumOfSquares(sum(), elements());
  return squares_;
}

void Chunk::Update(uint64_t attempt, const Hyperparameters& hyperparameters, float sum_factor,
                   int64_t update_count) {
  absl::MutexLock lock(&mutex_);
  if (attempt_ != attempt) std::memset(sum(), 0, elements() * sizeof(float));
  kernels::UpdateArgs args{.sum = sum(),
                           .sum_factor = sum_factor,
                           .master = master(),
                           .model_dtype = tensor_->dtype(),
                           .model = arrays_->weights,
                           .update_count = update_count,
                           .count = elements()};
  for (size_t slot = 0; slot < args.slots.size(); ++slot) {
    args.slots[slot] = reinterpret_cast<float*>(arrays_->slots[slot]);
  }
  kernels::Update(hyperparameters, args);
}

void Chunk::CommitBuffer(uint64_t attempt, uint64_t member_id) {
  absl::MutexLock lock(&mutex_);
  if (attempt_ != attempt || staged_by_ != member_id) return;
  std::memcpy(arrays_->master, arrays_->sum, ArrayBytes(kWeights));
}

std::byte* Chunk::Array(ArrayId array) const {
  if (array == kWeights) return arrays_->weights;
  return array == kMaster ? arrays_->master : arrays_->slots[array];
}

size_t Chunk::ElementBytes(ArrayId array) const {
  return array == kWeights || !tensor_->trainable() ? SizeBytes(tensor_->dtype()) : sizeof(float);
}

void Chunk::Read(ArrayId array, const Region& region, std::byte* out) const {
  const size_t size = ElementBytes(array);
  ForEachRunOf(region, [&](size_t start, size_t done, size_t count) {
    std::memcpy(out + done * size, Array(array) + start * size, count * size);
  });
}

void Chunk::Write(ArrayId array, const Region& region, const std::byte* values) {
  absl::MutexLock lock(&mutex_);
  const size_t size = ElementBytes(array);
  const bool narrow = arrays_->weights != arrays_->master;
  ForEachRunOf(region, [&](size_t start, size_t done, size_t count) {
    if (narrow && array == kWeights) return WriteNarrowWeights(start, values + done * size, count);
    std::memcpy(Array(array) + start * size, values + done * size, count * size);
    if (narrow && array == kMaster) {
      kernels::Narrow(master() + start, tensor_->dtype(),
                      arrays_->weights + start * ElementBytes(kWeights), count);
    }
  });
}

void Chunk::WriteNarrowWeights(size_t start, const std::byte* values, size_t count) {
  const auto* const incoming = reinterpret_cast<const uint16_t*>(values);
  auto* const weights = reinterpret_cast<uint16_t*>(arrays_->weights) + start;
  for (size_t i = 0; i < count;) {
    size_t end = i;
    for (; end < count && weights[end] != incoming[end]; ++end) weights[end] = incoming[end];
    if (end > i) kernels::Widen(tensor_->dtype(), weights + i, master() + start + i, end - i);
    i = end + 1;
  }
}

}  // namespace zerod::server
