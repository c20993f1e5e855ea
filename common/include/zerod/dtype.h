// Element types.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

namespace zerod {

// The numbers are those of zerod.v1.DType.
enum class DType {
  kFloat32 = 1,
  kBFloat16,
  kFloat16,
  kFloat64,
  kInt8,
  kUInt8,
  kInt16,
  kInt32,
  kInt64,
  kBool,
  kComplex64,
  kComplex128,
  kFloat8E4M3Fn,
  kFloat8E5M2,
  kFloat8E4M3Fnuz,
  kFloat8E5M2Fnuz,
  kFloat8E8M0Fnu,
};

namespace internal {
struct DTypeInfo {
  std::string_view name;
  size_t size_bytes;
};
inline constexpr std::array<DTypeInfo, 17> kDTypes{{{"float32", 4},
                                                    {"bfloat16", 2},
                                                    {"float16", 2},
                                                    {"float64", 8},
                                                    {"int8", 1},
                                                    {"uint8", 1},
                                                    {"int16", 2},
                                                    {"int32", 4},
                                                    {"int64", 8},
                                                    {"bool", 1},
                                                    {"complex64", 8},
                                                    {"complex128", 16},
                                                    {"float8_e4m3fn", 1},
                                                    {"float8_e5m2", 1},
                                                    {"float8_e4m3fnuz", 1},
                                                    {"float8_e5m2fnuz", 1},
                                                    {"float8_e8m0fnu", 1}}};
}  // namespace internal

constexpr bool IsValid(DType dtype) {
  return dtype >= DType::kFloat32 && dtype <= DType::kFloat8E8M0Fnu;
}

// A view of such a tensor may also be of kUInt8, since not every library can name these types.
constexpr bool IsFloat8(DType dtype) { return dtype >= DType::kFloat8E4M3Fn && IsValid(dtype); }

// Whether trainable tensors and gradients may have this type.
constexpr bool IsTrainable(DType dtype) {
  return dtype >= DType::kFloat32 && dtype <= DType::kFloat16;
}

constexpr size_t SizeBytes(DType dtype) {
  return internal::kDTypes.at(static_cast<size_t>(dtype) - 1).size_bytes;
}

// Returns PyTorch's name for the type, without "torch.".
constexpr std::string_view Name(DType dtype) {
  return IsValid(dtype) ? internal::kDTypes.at(static_cast<size_t>(dtype) - 1).name : "unknown";
}

// Returns the type of that name. If there is none, the result fails IsValid.
constexpr DType DTypeNamed(std::string_view name) {
  auto dtype = DType::kFloat32;
  while (IsValid(dtype) && Name(dtype) != name) dtype = DType{static_cast<int>(dtype) + 1};
  return dtype;
}

}  // namespace zerod
