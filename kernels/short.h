// The `Shorts` of encodings-inl.h with one lane, for the scalar reference and for CUDA.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace zerod::kernels::scalar {

struct Shorts {
  int16_t value;
};

// Returns the low 16 bits in every lane.
constexpr Shorts Short(int bits) { return {static_cast<int16_t>(bits)}; }

constexpr Shorts operator+(Shorts a, Shorts b) { return Short(a.value + b.value); }
constexpr Shorts operator-(Shorts a, Shorts b) { return Short(a.value - b.value); }
constexpr Shorts operator*(Shorts a, Shorts b) { return Short(a.value * b.value); }
constexpr Shorts operator&(Shorts a, Shorts b) { return Short(a.value & b.value); }
constexpr Shorts operator|(Shorts a, Shorts b) { return Short(a.value | b.value); }
constexpr Shorts operator^(Shorts a, Shorts b) { return Short(a.value ^ b.value); }

// Comparisons give masks: -1 where they hold, and otherwise 0.
constexpr Shorts Greater(Shorts a, Shorts b) { return Short(a.value > b.value ? -1 : 0); }
constexpr Shorts Equal(Shorts a, Shorts b) { return Short(a.value == b.value ? -1 : 0); }
constexpr Shorts Unless(Shorts mask, Shorts a) { return Short(~mask.value & a.value); }

constexpr Shorts Least(Shorts a, Shorts b) { return a.value < b.value ? a : b; }
constexpr Shorts Most(Shorts a, Shorts b) { return a.value > b.value ? a : b; }

// It takes both as unsigned. GCC 12 vectorizes the signed product's high half wrongly.
constexpr Shorts HighProduct(Shorts a, Shorts b) {
  const uint32_t product =
      uint32_t{static_cast<uint16_t>(a.value)} * static_cast<uint16_t>(b.value);
  return Short(static_cast<int>(product >> 16));
}

// Both shift in zeros.
template <int kBits>
constexpr Shorts ShiftUp(Shorts a) {
  return Short(a.value << kBits);
}
template <int kBits>
constexpr Shorts ShiftDown(Shorts a) {
  return Short(static_cast<uint16_t>(a.value) >> kBits);
}

// The part of a Share that reads and writes one element at a time.
struct ElementAccess {
  static constexpr Shorts Lanes() { return Short(0); }

  template <typename Halves>
  static constexpr Halves Get(const float* values, size_t i) {
    const auto bits = std::bit_cast<int32_t>(values[i]);
    return {Short(bits), Short(bits >> 16)};
  }
  static constexpr void Set(Shorts low, Shorts high, float* values, size_t i) {
    values[i] = std::bit_cast<float>(high.value << 16 | static_cast<uint16_t>(low.value));
  }

  template <typename Code>
  static constexpr Shorts Load(const Code* codes, size_t i) {
    return Short(codes[i]);
  }
  template <typename Code>
  static constexpr void Store(Shorts code, Code* codes, size_t i) {
    codes[i] = static_cast<Code>(code.value);
  }
};

}  // namespace zerod::kernels::scalar
