// Stored values in another floating-point type.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "zerod/dtype.h"

namespace zerod::client {

class Caster {
 public:
  static bool CanCast(DType from, DType to) {
    return from == to || (IsTrainable(from) && IsTrainable(to));
  }

  // Rounds to nearest. The result stays until the next call.
  std::span<const std::byte> Cast(std::span<const std::byte> values, DType from, DType to);
  // Whether the last call made a finite value infinite in float16.
  bool overflowed() const { return overflowed_; }

 private:
  std::vector<float> wide_;
  std::vector<uint16_t> narrow_;
  bool overflowed_ = false;
};

}  // namespace zerod::client
