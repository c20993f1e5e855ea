// How masters and slots are stored. Their math is in encodings-inl.h.
//
// An encoded array is one code for each element. If the encoding has headers, one for each row of
// kRowElements follows the codes. Bytes of zero decode to zeros, or for a remainder to the weights.
// Encoding what was decoded gives the same values again, so state can travel as floats.
#pragma once

#include <cstddef>
#include <cstdint>

namespace zerod::kernels {

enum class Encoding : uint8_t {
  kFloat32,
  kBFloat16,
  // Four leading bits of significand, and an exponent that is relative to the row's largest.
  kBlock8,
  // These hold the distance of a master from its bfloat16 weight. The first loses nothing but a
  // NaN's payload.
  kRemainder16,
  kRemainder8,
};

// A remainder is only for the masters of a bfloat16 model.
struct Encodings {
  bool operator==(const Encodings&) const = default;

  Encoding master = Encoding::kFloat32;
  Encoding slots = Encoding::kFloat32;
};

inline constexpr uint32_t kRowElements = 256;
using RowHeader = uint16_t;

constexpr bool IsRemainder(Encoding encoding) { return encoding >= Encoding::kRemainder16; }

constexpr bool HasHeaders(Encoding encoding) {
  return encoding == Encoding::kBlock8 || encoding == Encoding::kRemainder16;
}

constexpr size_t CodeBytes(Encoding encoding) {
  if (encoding == Encoding::kFloat32) return 4;
  return encoding == Encoding::kBFloat16 || encoding == Encoding::kRemainder16 ? 2 : 1;
}

constexpr size_t HeadersOffsetBytes(Encoding encoding, size_t count) {
  return (count * CodeBytes(encoding) + 1) / sizeof(RowHeader) * sizeof(RowHeader);
}

constexpr size_t EncodedBytes(Encoding encoding, size_t count) {
  const size_t rows = HasHeaders(encoding) ? (count + kRowElements - 1) / kRowElements : 0;
  return HeadersOffsetBytes(encoding, count) + rows * sizeof(RowHeader);
}

struct EncodedArray {
  constexpr size_t RowSize(size_t begin) const {
    return count - begin < kRowElements ? count - begin : kRowElements;
  }
  // These return where the row that starts at element `begin` has its parts.
  template <typename Code>
  constexpr Code* Codes(size_t begin) const {
    return static_cast<Code*>(bytes) + begin;
  }
  constexpr RowHeader& Header(size_t begin) const {
    const size_t first = HeadersOffsetBytes(encoding, count) / sizeof(RowHeader);
    return static_cast<RowHeader*>(bytes)[first + begin / kRowElements];
  }
  constexpr int16_t* Weights(size_t begin) const { return static_cast<int16_t*>(weights) + begin; }

  Encoding encoding = Encoding::kFloat32;
  void* bytes = nullptr;
  void* weights = nullptr;  // the other part of a remainder
  size_t count = 0;         // of the whole array
};

// The thresholds above which elements are rounded up, as signed 16-bit numbers that differ by
// `stride` from one element to the next. The default rounds to nearest. With uniform noise the
// rounding is right on average, so that changes smaller than the gap between two codes still add
// up.
struct Noise {
  // Returns the noise of a tensor's elements in one update. It depends on nothing else, so every
  // copy and every size of cluster rounds alike.
  static constexpr Noise OfUpdate(int64_t update_count) {
    uint64_t mixed = static_cast<uint64_t>(update_count) * 0x9E3779B97F4A7C15;
    mixed = (mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93;
    mixed = (mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93;
    return {static_cast<uint16_t>(mixed >> 48), 0x9E37};
  }

  constexpr Noise From(size_t index) const {
    return {static_cast<uint16_t>(first + index * stride), stride};
  }
  // Returns other noise, for a slot of the same elements. An odd factor keeps it uniform.
  constexpr Noise OfSlot(size_t slot) const {
    const size_t factor = 0x85EB + slot * 0x6C8E;
    return {static_cast<uint16_t>(first * factor), static_cast<uint16_t>(stride * factor)};
  }

  uint16_t first = 0xFFFF;
  uint16_t stride = 0;
};

}  // namespace zerod::kernels
