// Vector loads and stores that convert between float and each element type, with the bits of
// kernels/elements.h. Highway's own conversions truncate, or make Inf and NaN finite, on some
// targets and releases. Included once per target, after hwy/highway.h.
#if defined(ZEROD_KERNELS_CPU_CONVERT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ZEROD_KERNELS_CPU_CONVERT_INL_H_
#undef ZEROD_KERNELS_CPU_CONVERT_INL_H_
#else
#define ZEROD_KERNELS_CPU_CONVERT_INL_H_
#endif

#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"
#include "kernels/elements.h"

HWY_BEFORE_NAMESPACE();
namespace zerod::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using WordTag = hn::Rebind<int32_t, FloatTag>;
using HalfTag = hn::Rebind<uint16_t, FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Words = hn::Vec<WordTag>;  // signed, which every target can compare and pack
using Halves = hn::Vec<HalfTag>;

inline constexpr size_t kWidth = hn::MaxLanes(FloatTag());

HWY_INLINE Words Word(uint32_t bits) { return hn::Set(WordTag(), static_cast<int32_t>(bits)); }
HWY_INLINE Words BitsOf(Floats values) { return hn::BitCast(WordTag(), values); }
HWY_INLINE Floats FloatsOf(Words bits) { return hn::BitCast(FloatTag(), bits); }

HWY_INLINE Floats WidenLanes(BFloat16 /*type*/, Halves halves) {
  return FloatsOf(hn::ShiftLeft<16>(hn::PromoteTo(WordTag(), halves)));
}

HWY_INLINE Halves NarrowLanes(BFloat16 /*type*/, Floats values) {
  const hn::RebindToUnsigned<FloatTag> tag;
  const auto bits = hn::BitCast(tag, values);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(tag, 1));
  const auto rounded =
      hn::IfThenElse(hn::RebindMask(tag, hn::IsNaN(values)), hn::Or(bits, hn::Set(tag, kQuietBit)),
                     bits + hn::Set(tag, 0x7FFF) + odd);
  return hn::DemoteTo(HalfTag(), hn::BitCast(WordTag(), hn::ShiftRight<16>(rounded)));
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)

using Float16Tag = hn::Rebind<hwy::float16_t, FloatTag>;

HWY_INLINE Floats WidenLanes(Float16 /*type*/, Halves halves) {
  return hn::PromoteTo(FloatTag(), hn::BitCast(Float16Tag(), halves));
}

HWY_INLINE Halves NarrowLanes(Float16 /*type*/, Floats values) {
  return hn::BitCast(HalfTag(), hn::DemoteTo(Float16Tag(), values));
}

#else

HWY_INLINE Floats WidenLanes(Float16 /*type*/, Halves halves) {
  const Words narrow = hn::PromoteTo(WordTag(), halves);
  const Words magnitude = hn::And(narrow, Word(0x7FFF));
  const Floats subnormal = hn::ConvertTo(FloatTag(), magnitude) * hn::Set(FloatTag(), 0x1p-24F);
  Words bits = hn::IfThenElse(magnitude < Word(0x400), BitsOf(subnormal),
                              hn::ShiftLeft<13>(magnitude) + Word(kFloat16Rebias));
  bits = hn::Or(bits, hn::IfThenElseZero(magnitude > Word(0x7BFF), Word(kInfinityBits)));
  bits = hn::Or(bits, hn::IfThenElseZero(magnitude > Word(0x7C00), Word(kQuietBit)));
  return FloatsOf(hn::Or(bits, hn::ShiftLeft<16>(hn::And(narrow, Word(0x8000)))));
}

HWY_INLINE Halves NarrowLanes(Float16 /*type*/, Floats values) {
  const Words magnitude = hn::And(BitsOf(values), Word(0x7FFFFFFF));
  const Words bounded = hn::Min(magnitude, BitsOf(hn::Set(FloatTag(), 65536.0F)));
  // The floats just above 0.5 are 2^-24 apart, as float16's subnormals are: the add rounds.
  const Floats half = hn::Set(FloatTag(), 0.5F);
  const Words subnormal = BitsOf(FloatsOf(bounded) + half) - BitsOf(half);
  const Words odd = hn::And(hn::ShiftRight<13>(bounded), Word(1));
  const Words normal = hn::ShiftRight<13>(bounded - Word(kFloat16Rebias) + Word(0xFFF) + odd);
  const Words nan = hn::And(hn::ShiftRight<13>(hn::Or(magnitude, Word(kQuietBit))), Word(0x7FFF));
  Words narrow = hn::IfThenElse(magnitude < Word(kFloat16MinNormalBits), subnormal, normal);
  narrow = hn::IfThenElse(magnitude > Word(kInfinityBits), nan, narrow);
  const Words sign = hn::And(hn::ShiftRight<16>(BitsOf(values)), Word(0x8000));
  return hn::DemoteTo(HalfTag(), hn::Or(sign, narrow));
}

#endif

template <typename T>
HWY_INLINE Floats Read(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(FloatTag(), from);
  } else {
    return WidenLanes(T{}, hn::LoadU(HalfTag(), reinterpret_cast<const uint16_t*>(from)));
  }
}

// With `stream`, `to` must be aligned to the vector, and hwy::FlushStream must follow.
template <typename Tag>
HWY_INLINE void WriteLanes(hn::Vec<Tag> lanes, Tag tag, hn::TFromD<Tag>* to, bool stream) {
  // Stream writes at least 16 bytes, however short the vector.
  if constexpr (kWidth * sizeof(*to) >= 16) {
    if (stream) return hn::Stream(lanes, tag, to);
  }
  hn::StoreU(lanes, tag, to);
}

template <typename T>
HWY_INLINE void Write(Floats values, T* to, bool stream = false) {
  if constexpr (std::is_same_v<T, float>) {
    WriteLanes(values, FloatTag(), to, stream);
  } else {
    WriteLanes(NarrowLanes(T{}, values), HalfTag(), reinterpret_cast<uint16_t*>(to), stream);
  }
}

}  // namespace zerod::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
