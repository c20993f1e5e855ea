#include "server/shard/chunk.h"

#include <algorithm>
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

ArraySet Chunk::BlocksOf(ArrayId array) const {
  const bool needs_weights = kernels::IsRemainder(ArrayEncoding(tensor(), array));
  return Only(BlockOf(array)) | (needs_weights ? Only(kWeights) : ArraySet());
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
  if (!BlocksOf(kMaster)[kWeights]) access.read.reset(kWeights);
  return access;
}

void Chunk::AddGradient(Arithmetic& on, const Blocks& blocks, uint64_t attempt,
                        const Region& region, DType dtype, const std::byte* values, float factor,
                        bool replaces) {
  using kernels::SumMode;
  auto* const sum = At<float>(blocks, kSum);
  absl::MutexLock lock(&mutex_);
  const bool first = tag_.attempt != attempt || replaces;
  if (!first) WidenKept(blocks);
  tag_ = {.attempt = attempt, .is_measured = !region, .is_replaced = replaces};
  has_needed_floats_ |= !first || region || dtype != DType::kBFloat16;
  if (MayKeepPush()) {
    tag_.kept_factor = factor;
    squares_.value = kernels::Keep(values, factor, sum, elements());
    return;
  }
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

void Chunk::WidenSum(const Blocks& blocks) {
  absl::MutexLock lock(&mutex_);
  WidenKept(blocks);
}

void Chunk::WidenKept(const Blocks& blocks) {
  if (!tag_.kept_factor) return;
  has_needed_floats_ = true;
  kernels::WidenKept(*tag_.kept_factor, At(blocks, kSum), elements());
  tag_.kept_factor.reset();
}

void Chunk::EditSum(Arithmetic& on, const Blocks& blocks, uint64_t attempt,
                    const Hyperparameters& edit) {
  absl::MutexLock lock(&mutex_);
  if (tag_.attempt != attempt) return;
  WidenKept(blocks);
  tag_.is_measured = false;
  auto* const sum = At<float>(blocks, kSum);
  on.Update(edit, {.sum = sum, .master = sum, .count = elements()});
}

void Chunk::MoveSum(uint64_t from, uint64_t to) {
  absl::MutexLock lock(&mutex_);
  // A probe may have overwritten the squares.
  if (tag_.attempt == from) tag_ = {.attempt = to, .kept_factor = tag_.kept_factor};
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
  WidenKept(blocks);
  on.SumOfSquares(At<float>(blocks, kSum), elements(), squares_);
  tag_.is_measured = true;
}

std::optional<Arithmetic::Squares> Chunk::Squares(uint64_t attempt) {
  absl::MutexLock lock(&mutex_);
  return tag_.attempt == attempt ? std::optional(squares_) : std::nullopt;
}

kernels::UpdateArgs Chunk::BeginUpdate(Arithmetic& on, const Blocks& blocks,
                                       const UpdateInputs& inputs) {
  if (tag_.attempt != inputs.attempt) {
    const bool stays_narrow = MayKeepPush();
    tag_ = {.kept_factor = stays_narrow ? std::optional(1.0F) : std::nullopt};
    on.Zero(At(blocks, kSum), elements() * (stays_narrow ? sizeof(uint16_t) : sizeof(float)));
  }
  const UpdateInputs::OfTensor& own = inputs.of_tensor[tensor_id()];
  kernels::UpdateArgs args{
      .sum = At(blocks, kSum),
      .sum_factor = inputs.sum_factor * own.factor,
      .master = At(blocks, kMaster),
      .model_dtype = tensor().dtype(),
      .model = At(blocks, kWeights),
      .update_count = own.update_count,
      .count = elements(),
      .trust_ratio = own.trust_ratio,
      .encodings = tensor().encodings(),
      .noise = kernels::Noise::OfUpdate(own.update_count).From(tensor().ChunkStart(index())),
      .kept_factor = tag_.kept_factor};
  const std::vector<int>& used = inputs.groups[tensor().group()].used_slots;
  for (size_t i = 0; i < used.size(); ++i) args.slots[i] = At(blocks, kFirstSlot + used[i]);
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

void Chunk::Preview(const Blocks& blocks, const UpdateInputs* inputs, std::byte* block) {
  std::byte* const weights = block + place_.offsets[kWeights];
  if (inputs == nullptr) return CopyTo(blocks, kWeights, weights);
  absl::MutexLock lock(&mutex_);
  kernels::UpdateArgs args = BeginUpdate(OnHost(), blocks, *inputs);
  args.preview = weights;
  kernels::Update(inputs->groups[tensor().group()].hyperparameters, args);
}

std::span<const std::byte> Chunk::Stored(const Blocks& blocks, ArrayId block) const {
  return {At(blocks, block), StoredBytes(tensor(), block, static_cast<int64_t>(elements()))};
}

void Chunk::Restore(const Blocks& blocks, ArrayId block, const std::byte* bytes) {
  absl::MutexLock lock(&mutex_);
  std::memcpy(At(blocks, block), bytes, Stored(blocks, block).size());
  if (block == kMaster && !BlocksOf(kMaster)[kWeights]) {
    kernels::Narrow(At<float>(blocks, kMaster), tensor().dtype(), At(blocks, kWeights), elements());
  }
}

void Chunk::CopyTo(const Blocks& blocks, ArrayId array, std::byte* out) {
  absl::MutexLock lock(&mutex_);
  if (array == kSum) WidenKept(blocks);
  Read(OnHost(), blocks, array, std::nullopt, out);
}

size_t Chunk::SizeBytes(ArrayId array, const Region& region) const {
  return (region ? Elements(*region) : elements()) * zerod::SizeBytes(ArrayDType(tensor(), array));
}

kernels::EncodedArray Chunk::Encoded(const Blocks& blocks, ArrayId array) const {
  const kernels::Encoding encoding = ArrayEncoding(tensor(), array);
  return {encoding, At(blocks, array),
          kernels::IsRemainder(encoding) ? At(blocks, kWeights) : nullptr, elements()};
}

void Chunk::Read(Arithmetic& on, const Blocks& blocks, ArrayId array, const Region& region,
                 std::byte* out) const {
  const size_t size = zerod::SizeBytes(ArrayDType(tensor(), array));
  const kernels::EncodedArray encoded = Encoded(blocks, array);
  ForEachSpanOf(region, [&](size_t start, size_t done, size_t count) {
    if (encoded.encoding == kernels::Encoding::kFloat32) {
      return on.Copy(out + done * size, At(blocks, array) + start * size, count * size);
    }
    kernels::Decode(encoded, start, count, reinterpret_cast<float*>(out) + done);
  });
}

void Chunk::Write(const Blocks& blocks, ArrayId array, const Region& region,
                  const std::byte* values) {
  absl::MutexLock lock(&mutex_);
  const size_t size = zerod::SizeBytes(ArrayDType(tensor(), array));
  ForEachSpanOf(region, [&](size_t start, size_t done, size_t count) {
    if (array == kWeights && place_.arrays[kMaster]) {
      WriteNarrowWeights(blocks, start, reinterpret_cast<const uint16_t*>(values) + done, count);
    } else if (BlockOf(array) >= kMaster) {
      WriteFloats(blocks, array, start, reinterpret_cast<const float*>(values) + done, count);
    } else {
      std::memcpy(At(blocks, array) + start * size, values + done * size, count * size);
    }
  });
}

void Chunk::WriteFloats(const Blocks& blocks, ArrayId array, size_t start, const float* values,
                        size_t count) const {
  const kernels::EncodedArray encoded = Encoded(blocks, array);
  if (encoded.encoding != kernels::Encoding::kFloat32) {
    return kernels::Encode(encoded, start, count, values);
  }
  std::copy_n(values, count, At<float>(blocks, array) + start);
  if (array != kMaster) return;
  kernels::Narrow(values, tensor().dtype(), At<uint16_t>(blocks, kWeights) + start, count);
}

void Chunk::WriteNarrowWeights(const Blocks& blocks, size_t start, const uint16_t* values,
                               size_t count) const {
  constexpr size_t kRow = kernels::kRowElements;
  for (const size_t end = start + count; start < end; start += count, values += count) {
    count = std::min(end - start, kRow - start % kRow);
    uint16_t* const weights = At<uint16_t>(blocks, kWeights) + start;
    if (std::equal(values, values + count, weights)) continue;
    float masters[kRow];
    float widened[kRow];
    kernels::Decode(Encoded(blocks, kMaster), start, count, masters);
    kernels::Widen(tensor().dtype(), values, widened, count);
    for (size_t i = 0; i < count; ++i)
      masters[i] = values[i] == weights[i] ? masters[i] : widened[i];
    WriteFloats(blocks, kMaster, start, masters, count);
    std::copy_n(values, count, weights);  // Narrowing would have made a NaN quiet.
  }
}

void Chunk::Inherit(const Blocks& blocks, const Chunk& old, const Blocks& old_blocks) {
  std::memcpy(At(blocks, kWeights), old.At(old_blocks, kWeights), SizeBytes(kWeights));
  for (ArrayId array = kMaster; array < kMaxArrays; ++array) {
    if (!place_.arrays[array]) continue;
    if (array != kMaster && tensor().rule().name != old.tensor().rule().name) break;
    const std::optional<ArrayId> source = FindArray(old.tensor(), SlotName(tensor(), array));
    const bool has_source = source && old.place_.arrays[*source];
    if (!has_source && array != kMaster) continue;
    // The two may differ in their encodings.
    for (size_t start = 0; start < elements(); start += kernels::kRowElements) {
      const size_t count = std::min<size_t>(kernels::kRowElements, elements() - start);
      float values[kernels::kRowElements];
      if (has_source) {
        kernels::Decode(old.Encoded(old_blocks, *source), start, count, values);
      } else {
        kernels::Widen(tensor().dtype(), old.At<uint16_t>(old_blocks, kWeights) + start, values,
                       count);
      }
      WriteFloats(blocks, array, start, values, count);
    }
  }
}

}  // namespace zerod::server
