#include "server/shard/chunk.h"

#include <cstring>

#include "common/box_math.h"
#include "kernels/kernels.h"

namespace zerod::server {

template <typename Visit>
void Chunk::ForEachSpanOf(const Region& region, const Visit& visit) const {
  if (!region) return visit(0, 0, elements());
  ForEachSpan(tensor().ChunkBox(index()), *region, visit);
}

void Chunk::Bind(const Place& place) {
  absl::MutexLock lock(&mutex_);
  place_ = place;
  squares_.index = place.index_on_gpu;
}

Access Chunk::AccessToWrite(ArrayId array) const {
  // The weights and the master follow each other.
  const bool is_value = array == kWeights || array == kMaster;
  const ArraySet arrays = is_value ? Only(kWeights) | Only(BlockOf(kMaster)) : Only(array);
  return {batch(), arrays, arrays};
}

Access Chunk::AccessToUpdate() const {
  Access access{.batch = batch(), .read = place_.arrays, .written = place_.arrays};
  access.written.reset(kSum);
  if (place_.arrays[kMaster]) access.read.reset(kWeights);
  return access;
}

void Chunk::AddGradient(Arithmetic& on, const Blocks& blocks, uint64_t attempt,
                        const Region& region, DType dtype, const std::byte* values, float factor,
                        bool replaces) {
  using kernels::SumMode;
  auto* const sum = At<float>(blocks, kSum);
  absl::MutexLock lock(&mutex_);
  const bool first = std::exchange(tag_.attempt, attempt) != attempt || replaces;
  tag_.is_measured = !region;
  tag_.is_replaced = replaces;
  if (!region) {
    return on.Accumulate(first ? SumMode::kStart : SumMode::kAdd, dtype, values, factor, sum,
                         elements(), &squares_);
  }
  if (first) on.Zero(sum, elements() * sizeof(float));
  ForEachSpanOf(region, [&](size_t start, size_t done, size_t count) {
    on.Accumulate(SumMode::kAdd, dtype, values + done * zerod::SizeBytes(dtype), factor,
                  sum + start, count, nullptr);
  });
}

void Chunk::EditSum(Arithmetic& on, const Blocks& blocks, uint64_t attempt,
                    const Hyperparameters& edit) {
  absl::MutexLock lock(&mutex_);
  if (tag_.attempt != attempt) return;
  tag_.is_measured = false;
  auto* const sum = At<float>(blocks, kSum);
  on.Update(edit, {.sum = sum, .master = sum, .count = elements()});
}

void Chunk::MoveSum(uint64_t from, uint64_t to) {
  absl::MutexLock lock(&mutex_);
  // A probe may have overwritten the squares.
  if (tag_.attempt == from) tag_ = {.attempt = to};
}

void Chunk::StageBuffer(Arithmetic& on, const Blocks& blocks, uint64_t attempt, uint64_t member_id,
                        const std::byte* values) {
  absl::MutexLock lock(&mutex_);
  if (tag_.attempt == attempt && tag_.staged_by < member_id) return;
  tag_ = {attempt, member_id, /*is_measured=*/true};
  on.Copy(At(blocks, kSum), values, SizeBytes(kSum));
}

uint64_t Chunk::staged_by() {
  absl::MutexLock lock(&mutex_);
  return tag_.staged_by;
}

bool Chunk::is_replaced() {
  absl::MutexLock lock(&mutex_);
  return tag_.is_replaced;
}

void Chunk::TagSum(uint64_t attempt, uint64_t staged_by) {
  absl::MutexLock lock(&mutex_);
  tag_ = {attempt, staged_by, /*is_measured=*/true};
}

void Chunk::TakeSum(Arithmetic& on, const Blocks& blocks, uint64_t attempt, uint64_t staged_by,
                    const std::byte* values) {
  absl::MutexLock lock(&mutex_);
  tag_ = {attempt, staged_by, /*is_measured=*/true};  // Only primaries count in the norm.
  on.Copy(At(blocks, kSum), values, SizeBytes(kSum));
}

bool Chunk::NeedsMeasuring(uint64_t attempt) {
  absl::MutexLock lock(&mutex_);
  return tag_.attempt == attempt && !tag_.is_measured;
}

void Chunk::Measure(Arithmetic& on, const Blocks& blocks) {
  absl::MutexLock lock(&mutex_);
  on.SumOfSquares(At<float>(blocks, kSum), elements(), squares_);
  tag_.is_measured = true;
}

std::optional<Arithmetic::Squares> Chunk::Squares(uint64_t attempt) {
  absl::MutexLock lock(&mutex_);
  return tag_.attempt == attempt ? std::optional(squares_) : std::nullopt;
}

kernels::UpdateArgs Chunk::BeginUpdate(Arithmetic& on, const Blocks& blocks,
                                       const UpdateInputs& inputs) {
  if (tag_.attempt != inputs.attempt) on.Zero(At(blocks, kSum), elements() * sizeof(float));
  const UpdateInputs::OfTensor& own = inputs.of_tensor[tensor_id()];
  kernels::UpdateArgs args{.sum = At<float>(blocks, kSum),
                           .sum_factor = inputs.sum_factor * own.factor,
                           .master = At<float>(blocks, kMaster),
                           .model_dtype = tensor().dtype(),
                           .model = At(blocks, kWeights),
                           .update_count = own.update_count,
                           .count = elements(),
                           .trust_ratio = own.trust_ratio};
  const std::vector<int>& used = inputs.groups[tensor().group()].used_slots;
  for (size_t i = 0; i < used.size(); ++i) args.slots[i] = At<float>(blocks, kFirstSlot + used[i]);
  return args;
}

void Chunk::Probe(Arithmetic& on, const Blocks& blocks, const UpdateInputs& inputs) {
  absl::MutexLock lock(&mutex_);
  on.Probe(inputs.groups[tensor().group()].hyperparameters, BeginUpdate(on, blocks, inputs),
           squares_);
}

Arithmetic::Squares Chunk::Probed() {
  absl::MutexLock lock(&mutex_);
  return squares_;
}

void Chunk::Update(Arithmetic& on, const Blocks& blocks, const UpdateInputs& inputs) {
  absl::MutexLock lock(&mutex_);
  if (tensor().trainable()) {
    on.Update(inputs.groups[tensor().group()].hyperparameters, BeginUpdate(on, blocks, inputs));
  } else if (tag_.attempt == inputs.attempt &&
             (tensor().kind() == v1::TENSOR_KIND_STATE || tag_.staged_by == inputs.buffer_source)) {
    on.Copy(At(blocks, kWeights), At(blocks, kSum), SizeBytes(kWeights));
  }
}

void Chunk::CopyTo(const Blocks& blocks, ArrayId array, std::byte* out) {
  absl::MutexLock lock(&mutex_);
  std::memcpy(out, At(blocks, array), SizeBytes(array));
}

std::span<const std::byte> Chunk::Values(const Blocks& blocks, ArrayId array) const {
  return {At(blocks, array), SizeBytes(array)};
}

size_t Chunk::SizeBytes(ArrayId array, const Region& region) const {
  return (region ? Elements(*region) : elements()) * zerod::SizeBytes(ArrayDType(tensor(), array));
}

void Chunk::Read(Arithmetic& on, const std::byte* block, ArrayId array, const Region& region,
                 std::byte* out) const {
  const size_t size = zerod::SizeBytes(ArrayDType(tensor(), array));
  const std::byte* const values = block + place_.offsets[BlockOf(array)];
  ForEachSpanOf(region, [&](size_t start, size_t done, size_t count) {
    on.Copy(out + done * size, values + start * size, count * size);
  });
}

void Chunk::Write(const Blocks& blocks, ArrayId array, const Region& region,
                  const std::byte* values) {
  absl::MutexLock lock(&mutex_);
  const size_t size = zerod::SizeBytes(ArrayDType(tensor(), array));
  const bool narrow = place_.arrays[kMaster];
  ForEachSpanOf(region, [&](size_t start, size_t done, size_t count) {
    if (narrow && array == kWeights) {
      return WriteNarrowWeights(blocks, start, values + done * size, count);
    }
    std::memcpy(At(blocks, array) + start * size, values + done * size, count * size);
    if (narrow && array == kMaster) {
      kernels::Narrow(At<float>(blocks, kMaster) + start, tensor().dtype(),
                      At<uint16_t>(blocks, kWeights) + start, count);
    }
  });
}

void Chunk::Inherit(const Blocks& blocks, const Chunk& old, const Blocks& old_blocks) {
  std::memcpy(At(blocks, kWeights), old.At(old_blocks, kWeights), SizeBytes(kWeights));
  for (ArrayId array = kMaster; array < kMaxArrays; ++array) {
    if (!place_.arrays[array]) continue;
    if (array != kMaster && tensor().rule().name != old.tensor().rule().name) break;
    const std::optional<ArrayId> source = FindArray(old.tensor(), SlotName(tensor(), array));
    if (source && old.place_.arrays[*source]) {
      std::memcpy(At(blocks, array), old.At(old_blocks, *source), SizeBytes(array));
    } else if (array == kMaster) {
      kernels::Widen(tensor().dtype(), At<uint16_t>(blocks, kWeights), At<float>(blocks, array),
                     elements());
    }
  }
}

void Chunk::WriteNarrowWeights(const Blocks& blocks, size_t start, const std::byte* values,
                               size_t count) const {
  const auto* const incoming = reinterpret_cast<const uint16_t*>(values);
  uint16_t* const weights = At<uint16_t>(blocks, kWeights) + start;
  float* const master = At<float>(blocks, kMaster) + start;
  for (size_t i = 0; i < count;) {
    size_t end = i;
    for (; end < count && weights[end] != incoming[end]; ++end) weights[end] = incoming[end];
    if (end > i) kernels::Widen(tensor().dtype(), weights + i, master + i, end - i);
    i = end + 1;
  }
}

}  // namespace zerod::server
