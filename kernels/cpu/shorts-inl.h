// The `Shorts` of encodings-inl.h on Highway, with the meanings of kernels/short.h, and a Share
// that is a full row. Included once per target, after hwy/highway.h.
#if defined(ZEROD_KERNELS_CPU_SHORTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ZEROD_KERNELS_CPU_SHORTS_INL_H_
#undef ZEROD_KERNELS_CPU_SHORTS_INL_H_
#else
#define ZEROD_KERNELS_CPU_SHORTS_INL_H_
#endif

#include <bit>
#include <cstdint>

#include "hwy/highway.h"
#include "kernels/encodings.h"

#if HWY_TARGET != HWY_SCALAR  // That target has no vectors of halves.
HWY_BEFORE_NAMESPACE();
namespace zerod::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using ShortTag = hn::ScalableTag<int16_t>;
using Shorts = hn::Vec<ShortTag>;

HWY_INLINE Shorts Short(int bits) { return hn::Set(ShortTag(), static_cast<int16_t>(bits)); }
HWY_INLINE Shorts Greater(Shorts a, Shorts b) { return hn::VecFromMask(ShortTag(), a > b); }
HWY_INLINE Shorts Equal(Shorts a, Shorts b) { return hn::VecFromMask(ShortTag(), a == b); }
HWY_INLINE Shorts Unless(Shorts mask, Shorts a) { return hn::AndNot(mask, a); }
HWY_INLINE Shorts Least(Shorts a, Shorts b) { return hn::Min(a, b); }
HWY_INLINE Shorts Most(Shorts a, Shorts b) { return hn::Max(a, b); }

HWY_INLINE Shorts HighProduct(Shorts a, Shorts b) {
  const hn::RebindToUnsigned<ShortTag> tag;
  return hn::BitCast(ShortTag(), hn::MulHigh(hn::BitCast(tag, a), hn::BitCast(tag, b)));
}

template <int kBits>
HWY_INLINE Shorts ShiftUp(Shorts a) {
  return hn::ShiftLeft<kBits>(a);
}
template <int kBits>
HWY_INLINE Shorts ShiftDown(Shorts a) {
  const hn::RebindToUnsigned<ShortTag> tag;
  return hn::BitCast(ShortTag(), hn::ShiftRight<kBits>(hn::BitCast(tag, a)));
}

class FullRow {
  static_assert(std::endian::native == std::endian::little);
  static constexpr size_t kLanes = hn::MaxLanes(ShortTag());
  using Tag = hn::Repartition<float, ShortTag>;
  using ByteTag = hn::Rebind<int8_t, ShortTag>;

 public:
  static constexpr size_t kMostSize = kRowElements / kLanes;

  static size_t size() { return kMostSize; }
  static HWY_INLINE Shorts Lanes() { return hn::Iota(ShortTag(), 0); }
  static HWY_INLINE int Index(size_t i) { return static_cast<int>(i * kLanes); }
  static HWY_INLINE bool Any(Shorts mask) {
    return !hn::AllFalse(ShortTag(), hn::MaskFromVec(mask));
  }
  static HWY_INLINE int Largest(Shorts a) { return hn::GetLane(hn::MaxOfLanes(ShortTag(), a)); }

  template <typename Halves>
  static HWY_INLINE Halves Get(const float* values, size_t i) {
    const Shorts first = hn::BitCast(ShortTag(), hn::LoadU(Tag(), values + i * kLanes));
    const Shorts second =
        hn::BitCast(ShortTag(), hn::LoadU(Tag(), values + i * kLanes + kLanes / 2));
    return {hn::ConcatEven(ShortTag(), second, first), hn::ConcatOdd(ShortTag(), second, first)};
  }
  static HWY_INLINE void Set(Shorts low, Shorts high, float* values, size_t i) {
    const hn::RebindToUnsigned<ShortTag> tag;
    hn::StoreInterleaved2(hn::BitCast(tag, low), hn::BitCast(tag, high), tag,
                          reinterpret_cast<uint16_t*>(values + i * kLanes));
  }

  static HWY_INLINE Shorts Load(const int16_t* codes, size_t i) {
    return hn::LoadU(ShortTag(), codes + i * kLanes);
  }
  static HWY_INLINE Shorts Load(const int8_t* codes, size_t i) {
    return hn::PromoteTo(ShortTag(), hn::LoadU(ByteTag(), codes + i * kLanes));
  }
  static HWY_INLINE void Store(Shorts code, int16_t* codes, size_t i) {
    hn::StoreU(code, ShortTag(), codes + i * kLanes);
  }
  static HWY_INLINE void Store(Shorts code, int8_t* codes, size_t i) {
    const hn::RebindToUnsigned<ByteTag> tag;
    hn::StoreU(hn::DemoteTo(tag, code & Short(0xFF)), tag,
               reinterpret_cast<uint8_t*>(codes + i * kLanes));
  }
};

}  // namespace zerod::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
