// A sum of floats that does not depend on their order, and so not on which daemon holds which.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace zerod::server {

// Limb i counts units of 2^(32 i - 149). There is room for 2^32 terms.
struct ExactSum {
  // `value` must be finite and not negative.
  void Add(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t exponent = bits >> 23 & 0xff;
    const uint64_t mantissa = (bits & 0x7fffff) | (exponent > 0 ? 0x800000 : 0);
    const uint32_t shift = exponent > 0 ? exponent - 1 : 0;
    const uint64_t units = mantissa << shift % 32;
    limbs[shift / 32] += units & 0xffffffff;
    limbs[shift / 32 + 1] += units >> 32;
  }

  // Adds another sum's limbs. Returns false if their number is wrong.
  template <typename Limbs>
  bool AddLimbs(const Limbs& others) {
    if (static_cast<size_t>(others.size()) != limbs.size()) return false;
    std::ranges::transform(limbs, others, limbs.begin(), std::plus());
    return true;
  }

  double Value() const {
    double value = 0;
    for (size_t i = 0; i < limbs.size(); ++i) {
      value += std::ldexp(static_cast<double>(limbs[i]), 32 * static_cast<int>(i) - 149);
    }
    return value;
  }

  std::array<uint64_t, 9> limbs{};
};

}  // namespace zerod::server
