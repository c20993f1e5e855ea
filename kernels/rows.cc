#include "kernels/rows.h"

#include <algorithm>

namespace zerod::kernels {
namespace {

constexpr size_t kAheadElements = size_t{2} * kRowElements;

// Calls visit(the row's first element, the row's size, the span's first in it, and their count).
template <typename Visit>
void ForEachRowOf(const EncodedArray& array, size_t begin, size_t count, const Visit& visit) {
  for (const size_t end = begin + count; begin < end;) {
    const size_t row = begin - begin % kRowElements;
    const size_t size = array.RowSize(row);
    const size_t part = std::min(end, row + size) - begin;
    visit(row, size, begin - row, part);
    begin += part;
  }
}

}  // namespace

void DecodeSpan(const RowCodec& codec, const EncodedArray& array, size_t begin, size_t count,
                float* out) {
  ForEachRowOf(array, begin, count, [&](size_t row, size_t size, size_t first, size_t part) {
    float* const to = out + (row + first - begin);
    if (part == size) return codec.decode(array, row, to);
    float values[kRowElements];
    codec.decode(array, row, values);
    std::copy_n(values + first, part, to);
  });
}

void EncodeSpan(const RowCodec& codec, const EncodedArray& array, size_t begin, size_t count,
                const float* values) {
  ForEachRowOf(array, begin, count, [&](size_t row, size_t size, size_t first, size_t part) {
    const float* const from = values + (row + first - begin);
    if (part == size) return codec.encode(array, row, from, Noise());
    float merged[kRowElements];
    codec.decode(array, row, merged);
    std::copy_n(from, part, merged + first);
    codec.encode(array, row, merged, Noise());
  });
}

Rows::Rows(const RowCodec& codec, const UpdateArgs& args, size_t slots)
    : codec_(codec),
      args_(args),
      slots_(slots),
      master_{args.encodings.master, args.master, args.model, args.count} {
  if (args.preview != nullptr || !IsRemainder(master_.encoding))
    span_.model_dtype = args.model_dtype;
}

const FloatSpan* Rows::Next() {
  begin_ += span_.count;
  span_.count = args_.count - begin_;
  if (span_.count == 0) return nullptr;
  if (args_.kept_factor || args_.preview != nullptr || args_.encodings != Encodings()) {
    span_.count = std::min<size_t>(span_.count, kRowElements);
  } else if (span_.count >= kAheadElements + kRowElements) {
    span_.count = (span_.count - kAheadElements) / kRowElements * kRowElements;
  }
  LookAhead();
  if (args_.kept_factor) {
    const uint16_t* const gradient = static_cast<const uint16_t*>(args_.sum) + begin_;
    codec_.scale(gradient, *args_.kept_factor, sums_, span_.count);
  }
  span_.sum = args_.kept_factor ? sums_ : static_cast<const float*>(args_.sum) + begin_;
  span_.master = Decode(master_, masters_);
  for (size_t s = 0; s < slots_; ++s) span_.slots[s] = Decode(Slot(s), slot_values_[s]);
  if (span_.model_dtype != DType::kFloat32) {
    span_.model =
        static_cast<uint16_t*>(args_.preview != nullptr ? args_.preview : args_.model) + begin_;
  }
  return &span_;
}

void Rows::Encode() {
  if (args_.preview != nullptr) return;
  const Noise noise = args_.noise.From(begin_);
  if (master_.encoding != Encoding::kFloat32) codec_.encode(master_, begin_, masters_, noise);
  if (args_.encodings.slots == Encoding::kFloat32) return;
  for (size_t s = 0; s < slots_; ++s) {
    codec_.encode(Slot(s), begin_, slot_values_[s], noise.OfSlot(s));
  }
}

float* Rows::Decode(const EncodedArray& array, float* buffer) const {
  if (array.encoding == Encoding::kFloat32 && args_.preview == nullptr)
    return array.Codes<float>(begin_);
  codec_.decode(array, begin_, buffer);
  return buffer;
}

EncodedArray Rows::Slot(size_t slot) const {
  return {args_.encodings.slots, args_.slots[slot], nullptr, args_.count};
}

void Rows::LookAhead() {
  const size_t first = std::min(begin_ + kAheadElements, args_.count - span_.count);
  const auto ahead = [first](const void* array, size_t width_bytes) -> FloatSpan::Ahead {
    return {static_cast<const std::byte*>(array) + first * width_bytes, width_bytes};
  };
  span_.ahead[0] = ahead(args_.sum, args_.kept_factor ? sizeof(uint16_t) : sizeof(float));
  span_.ahead[1] = span_.ahead[2] = ahead(args_.master, CodeBytes(master_.encoding));
  if (IsRemainder(master_.encoding)) span_.ahead[2] = ahead(args_.model, sizeof(uint16_t));
  for (size_t s = 0; s < slots_; ++s) {
    span_.ahead[FloatSpan::kArraysBesideSlots + s] =
        ahead(args_.slots[s], CodeBytes(args_.encodings.slots));
  }
}

}  // namespace zerod::kernels
