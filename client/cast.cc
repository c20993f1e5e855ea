#include "client/cast.h"

#include <algorithm>
#include <cmath>

#include "kernels/kernels.h"

namespace zerod::client {

std::span<const std::byte> Caster::Cast(std::span<const std::byte> values, DType from, DType to) {
  overflowed_ = false;
  if (from == to) return values;
  const size_t count = values.size() / SizeBytes(from);
  std::span wide(reinterpret_cast<const float*>(values.data()), count);
  if (from != DType::kFloat32) {
    wide_.resize(count);
    kernels::Widen(from, values.data(), wide_.data(), count);
    wide = wide_;
  }
  if (to == DType::kFloat32) return std::as_bytes(wide);
  constexpr float kRoundsToInfinity = 65520;
  overflowed_ = to == DType::kFloat16 && std::any_of(wide.begin(), wide.end(), [](float value) {
                  return std::isfinite(value) && std::abs(value) >= kRoundsToInfinity;
                });
  narrow_.resize(count);
  kernels::Narrow(wide.data(), to, narrow_.data(), count);
  return std::as_bytes(std::span(narrow_));
}

}  // namespace zerod::client
