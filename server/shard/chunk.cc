#include "server/shard/chunk.h"

#include <cstring>

#include "common/box_math.h"
#include "kernels/kernels.h"

namespace zerod::server {

static_assert(kPlanes == kFirstSlotPlane + kernels::kMaxSlots);

template <typename Visit>
void Chunk::ForEachRunOf(const Region& region, const Visit& visit) const {
  if (!region) return visit(0, 0, elements());
  ForEachSpan(tensor().ChunkBox(index()), *region, visit);
}

void Chunk::Bind(const Place& place) {
  absl::MutexLock lock(&mutex_);
  place_ = place;
  squares_.index = place.index_on_gpu;
}

PlaneSet Chunk::PlanesToWrite(ArrayId array) const {
  return array >= 0 ? PlanesToRead(array) : PlanesToRead(kMaster) | PlanesToRead(kWeights);
}

Access Chunk::AccessToUpdate() const {
  Access access{.batch = batch(), .read = place_.planes, .written = place_.planes};
  access.written.reset(kSumPlane);
  if (place_.planes[kMasterPlane]) access.read.reset(kWeightsPlane);
  return access;
}

void Chunk::AddGradient(Arithmetic& on, const Blocks& blocks, uint64_t attempt,
                        const Region& region, DType dtype, const std::byte* values, float factor) {
  using kernels::SumMode;
  auto* const sum = At<float>(blocks, kSumPlane);
  absl::MutexLock lock(&mutex_);
  const bool first = std::exchange(attempt_, attempt) != attempt;
  measured_ = !region;
  if (!region) {
    return on.Accumulate(first ? SumMode::kStart : SumMode::kAdd, dtype, values, factor, sum,
                         elements(), &squares_);
  }
  if (first) on.Zero(sum, elements() * sizeof(float));
  ForEachRunOf(region, [&](size_t start, size_t done, size_t count) {
    on.Accumulate(SumMode::kAdd, dtype, values + done * zerod::SizeBytes(dtype), factor,
                  sum + start, count, nullptr);
  });
}

void Chunk::StageBuffer(Arithmetic& on, const Blocks& blocks, uint64_t attempt, uint64_t member_id,
                        const std::byte* values) {
  absl::MutexLock lock(&mutex_);
  if (attempt_ == attempt && staged_by_ < member_id) return;
  attempt_ = attempt;
  staged_by_ = member_id;
  measured_ = true;
  on.Copy(At(blocks, kSumPlane), values, SizeBytes(kWeights));
}

void Chunk::ReadSum(const Blocks& blocks, std::byte* out) {
  absl::MutexLock lock(&mutex_);
  std::memcpy(out, At(blocks, kSumPlane), SizeBytes(kMaster));
}

uint64_t Chunk::staged_by() {
  absl::MutexLock lock(&mutex_);
  return staged_by_;
}

void Chunk::TakeSum(Arithmetic& on, const Blocks& blocks, uint64_t attempt, uint64_t staged_by,
                    const std::byte* values) {
  absl::MutexLock lock(&mutex_);
  attempt_ = attempt;
  staged_by_ = staged_by;
  measured_ = true;  // the primary's part of the norm counts
  on.Copy(At(blocks, kSumPlane), values, SizeBytes(kMaster));
}

bool Chunk::NeedsMeasuring(uint64_t attempt) {
  absl::MutexLock lock(&mutex_);
  return attempt_ == attempt && !measured_;
}

void Chunk::Measure(Arithmetic& on, const Blocks& blocks) {
  absl::MutexLock lock(&mutex_);
  on.SumOfSquares(At<float>(blocks, kSumPlane), elements(), squares_);
  measured_ = true;
}

std::optional<Arithmetic::Squares> Chunk::Squares(uint64_t attempt) {
  absl::MutexLock lock(&mutex_);
  return attempt_ == attempt ? std::optional(squares_) : std::nullopt;
}

kernels::UpdateArgs Chunk::BeginUpdate(Arithmetic& on, const Blocks& blocks,
                                       const UpdateInputs& inputs) {
  if (attempt_ != inputs.attempt) on.Zero(At(blocks, kSumPlane), elements() * sizeof(float));
  const UpdateInputs::OfTensor& own = inputs.of_tensor[tensor_id()];
  kernels::UpdateArgs args{.sum = At<float>(blocks, kSumPlane),
                           .sum_factor = inputs.sum_factor,
                           .master = At<float>(blocks, PlaneOf(tensor(), kMaster)),
                           .model_dtype = tensor().dtype(),
                           .model = At(blocks, kWeightsPlane),
                           .update_count = own.update_count,
                           .count = elements(),
                           .trust_ratio = own.trust_ratio};
  for (int plane = kFirstSlotPlane; plane < kPlanes && place_.planes[plane]; ++plane) {
    args.slots[plane - kFirstSlotPlane] = At<float>(blocks, plane);
  }
  return args;
}

void Chunk::Probe(Arithmetic& on, const Blocks& blocks, const UpdateInputs& inputs) {
  absl::MutexLock lock(&mutex_);
  on.Probe(inputs.groups[tensor().group()], BeginUpdate(on, blocks, inputs), squares_);
}

Arithmetic::Squares Chunk::Probed() {
  absl::MutexLock lock(&mutex_);
  return squares_;
}

void Chunk::Update(Arithmetic& on, const Blocks& blocks, const UpdateInputs& inputs) {
  absl::MutexLock lock(&mutex_);
  on.Update(inputs.groups[tensor().group()], BeginUpdate(on, blocks, inputs));
}

void Chunk::CommitBuffer(Arithmetic& on, const Blocks& blocks, uint64_t attempt,
                         uint64_t member_id) {
  absl::MutexLock lock(&mutex_);
  if (attempt_ != attempt || staged_by_ != member_id) return;
  on.Copy(At(blocks, kWeightsPlane), At(blocks, kSumPlane), SizeBytes(kWeights));
}

std::span<const std::byte> Chunk::Values(const Blocks& blocks, ArrayId array) const {
  return {At(blocks, PlaneOf(tensor(), array)), SizeBytes(array)};
}

size_t Chunk::SizeBytes(ArrayId array, const Region& region) const {
  return (region ? Elements(*region) : elements()) * zerod::SizeBytes(ArrayDType(tensor(), array));
}

void Chunk::Read(Arithmetic& on, const std::byte* block, ArrayId array, const Region& region,
                 std::byte* out) const {
  const size_t size = zerod::SizeBytes(ArrayDType(tensor(), array));
  const std::byte* const values = block + place_.offsets[PlaneOf(tensor(), array)];
  ForEachRunOf(region, [&](size_t start, size_t done, size_t count) {
    on.Copy(out + done * size, values + start * size, count * size);
  });
}

void Chunk::Write(const Blocks& blocks, ArrayId array, const Region& region,
                  const std::byte* values) {
  absl::MutexLock lock(&mutex_);
  const size_t size = zerod::SizeBytes(ArrayDType(tensor(), array));
  const bool narrow = place_.planes[kMasterPlane];
  ForEachRunOf(region, [&](size_t start, size_t done, size_t count) {
    if (narrow && array == kWeights) {
      return WriteNarrowWeights(blocks, start, values + done * size, count);
    }
    std::memcpy(At(blocks, PlaneOf(tensor(), array)) + start * size, values + done * size,
                count * size);
    if (narrow && array == kMaster) {
      kernels::Narrow(At<float>(blocks, kMasterPlane) + start, tensor().dtype(),
                      At<uint16_t>(blocks, kWeightsPlane) + start, count);
    }
  });
}

void Chunk::Inherit(const Blocks& blocks, const Chunk& old, const Blocks& old_blocks) {
  std::memcpy(At(blocks, kWeightsPlane), old.At(old_blocks, kWeightsPlane), SizeBytes(kWeights));
  for (int plane = kMasterPlane; plane < kPlanes; ++plane) {
    if (!place_.planes[plane]) continue;
    if (old.place_.planes[plane]) {
      std::memcpy(At(blocks, plane), old.At(old_blocks, plane), elements() * sizeof(float));
    } else if (plane == kMasterPlane) {
      kernels::Widen(tensor().dtype(), At<uint16_t>(blocks, kWeightsPlane),
                     At<float>(blocks, plane), elements());
    }
  }
}

void Chunk::WriteNarrowWeights(const Blocks& blocks, size_t start, const std::byte* values,
                               size_t count) const {
  const auto* const incoming = reinterpret_cast<const uint16_t*>(values);
  uint16_t* const weights = At<uint16_t>(blocks, kWeightsPlane) + start;
  float* const master = At<float>(blocks, kMasterPlane) + start;
  for (size_t i = 0; i < count;) {
    size_t end = i;
    for (; end < count && weights[end] != incoming[end]; ++end) weights[end] = incoming[end];
    if (end > i) kernels::Widen(tensor().dtype(), weights + i, master + i, end - i);
    i = end + 1;
  }
}

}  // namespace zerod::server
