// The trainable element types as C++ types, and their scalar conversions.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "zerod/dtype.h"

namespace zerod::kernels {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// Calls visitor(T{}) for the element type T of a trainable `dtype`.
template <typename Visitor>
auto VisitElement(DType dtype, const Visitor& visitor) {
  if (dtype == DType::kBFloat16) return visitor(BFloat16{});
  if (dtype == DType::kFloat16) return visitor(Float16{});
  return visitor(float{});
}

// Bit patterns of float magnitudes.
inline constexpr uint32_t kInfinityBits = 0x7F800000;
inline constexpr uint32_t kQuietBit = 0x00400000;
inline constexpr uint32_t kFloat16MinNormalBits = 0x38800000;
// What separates float's exponent field from float16's.
inline constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

inline float ToFloat(float value) { return value; }

inline float ToFloat(BFloat16 value) {
  return std::bit_cast<float>(static_cast<uint32_t>(value) << 16);
}

inline float ToFloat(Float16 value) {
  const uint32_t sign = (static_cast<uint32_t>(value) & 0x8000) << 16;
  const uint32_t magnitude = static_cast<uint32_t>(value) & 0x7FFF;
  uint32_t bits = (magnitude << 13) + kFloat16Rebias;
  if (magnitude < 0x400) bits = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  if (magnitude >= 0x7C00) bits |= kInfinityBits;
  if (magnitude > 0x7C00) bits |= kQuietBit;
  return std::bit_cast<float>(sign | bits);
}

// bits / 2^shift, to nearest, ties to even.
constexpr uint32_t ShiftRounded(uint32_t bits, uint32_t shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

template <typename T>
T FromFloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  if constexpr (std::is_same_v<T, BFloat16>) {
    return static_cast<T>(magnitude > kInfinityBits ? (bits | kQuietBit) >> 16
                                                    : ShiftRounded(bits, 16));
  } else if constexpr (std::is_same_v<T, Float16>) {
    uint32_t narrow = 0;
    if (magnitude > kInfinityBits) {
      narrow = ((magnitude | kQuietBit) >> 13) & 0x7FFF;
    } else if (magnitude >= kFloat16MinNormalBits) {
      narrow = std::min(ShiftRounded(magnitude - kFloat16Rebias, 13), 0x7C00U);
    } else {
      const uint32_t significand = (magnitude & 0x7FFFFF) | 0x800000;
      narrow = ShiftRounded(significand, std::min(126 - (magnitude >> 23), 25U));
    }
    return static_cast<T>(((bits >> 16) & 0x8000) | narrow);
  } else {
    return value;
  }
}

}  // namespace zerod::kernels
