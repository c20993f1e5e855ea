// kernels.h on Highway. This file includes itself once per instruction set. The loops take whole
// rows and leave what remains to the scalar reference.

// Memory bounds these kernels, so further targets would only add compile time. Vectors whose width
// is unknown at compile time also have no operators; Arm runs NEON.
#define HWY_DISABLED_TARGETS \
  ((HWY_AVX3 - 1) | HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <variant>

#include "kernels/elements.h"
#include "kernels/kernels.h"
#include "kernels/reference.h"
#include "kernels/rules.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cc"
#include "hwy/foreach_target.h"  // must precede highway.h

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "kernels/cpu/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace zerod::kernels::HWY_NAMESPACE {
namespace {

constexpr size_t kLineBytes = 64;
constexpr size_t kRow = reference::Squares::kLanes;
static_assert(kRow % kWidth == 0);
static_assert(kRow * sizeof(float) == kLineBytes, "one line is prefetched per row");
constexpr size_t kPrefetchElements = 256;

template <typename V>
HWY_INLINE V Splat(float value) {
  return hn::Set(FloatTag(), value);
}
using hn::Sqrt;
HWY_INLINE Floats IfGreater(Floats a, Floats b, Floats x, Floats y) {
  return hn::IfThenElse(hn::Gt(a, b), x, y);
}

#define ZEROD_RULE_FUNCTION HWY_INLINE
#include "kernels/rules-inl.h"

size_t WholeRows(size_t count) { return count - count % kRow; }

// Writing past the cache saves reading the lines that are overwritten. For a short span the fence
// would cost more than that.
bool ShouldStream(const void* out, size_t count) {
  constexpr size_t kMinElements = 4096;
  return count >= kMinElements && reinterpret_cast<uintptr_t>(out) % kLineBytes == 0;
}

// reference::Squares, held in registers.
class SquareLanes {
 public:
  HWY_INLINE SquareLanes() {
    for (auto& part : parts_) part = hn::Zero(Tag());
  }

  HWY_INLINE void AddRow(const float* row) {
#pragma GCC unroll 16
    for (size_t p = 0; p < kParts; ++p) {
      const auto wide = hn::PromoteTo(Tag(), hn::LoadU(hn::Rebind<float, Tag>(), row + p * kPart));
      parts_[p] = hn::MulAdd(wide, wide, parts_[p]);
    }
  }

  HWY_INLINE float Total(const float* rest, size_t count) const {
    reference::Squares squares;
#pragma GCC unroll 16
    for (size_t p = 0; p < kParts; ++p) hn::StoreU(parts_[p], Tag(), &squares.lanes[p * kPart]);
    squares.Add(rest, count);
    return squares.Total();
  }

 private:
  using Tag = hn::ScalableTag<double>;
  static constexpr size_t kPart = hn::MaxLanes(Tag());
  static constexpr size_t kParts = kRow / kPart;

  hn::Vec<Tag> parts_[kParts];
};

template <typename T>
float AccumulateRows(SumMode mode, const T* gradient, float factor, float* sum, size_t count,
                     DType dtype) {
  const size_t end = WholeRows(count);
  const bool stream = mode == SumMode::kStart && ShouldStream(sum, count);
  SquareLanes squares;
  for (size_t i = 0; i < end; i += kRow) {
    HWY_ALIGN float row[kRow];
#pragma GCC unroll 4
    for (size_t j = 0; j < kRow; j += kWidth) {
      Floats values = Splat<Floats>(factor) * Read(gradient + i + j);
      if (mode == SumMode::kAdd) values = Read(sum + i + j) + values;
      Write(values, sum + i + j, stream);
      Write(values, row + j);
    }
    squares.AddRow(row);
  }
  if (stream) hwy::FlushStream();
  reference::Accumulate(mode, dtype, gradient + end, factor, sum + end, count - end);
  return squares.Total(sum + end, count - end);
}

template <typename From, typename To>
void Convert(const From* from, To* to, size_t count) {
  const size_t end = WholeRows(count);
  for (size_t i = 0; i < end; i += kWidth) Write(Read(from + i), to + i);
  for (size_t i = end; i < count; ++i) to[i] = FromFloat<To>(ToFloat(from[i]));
}

template <size_t kSlots>
HWY_INLINE void PrefetchAfter(size_t row, size_t end, const UpdateArgs& args) {
  if (const size_t ahead = row + kPrefetchElements; ahead < end) {
    hwy::Prefetch(args.sum + ahead);
    hwy::Prefetch(args.master + ahead);
    for (size_t s = 0; s != kSlots; ++s) hwy::Prefetch(args.slots[s] + ahead);
  }
}

// `rule` and `args` are copies so that no store can alias them and they stay in registers.
template <typename T, typename R>
void UpdateRows(const R rule, const UpdateArgs args) {  // NOLINT(performance-*)
  constexpr bool kHasModel = !std::is_same_v<T, float>;
  T* const model = static_cast<T*>(args.model);
  const size_t end = WholeRows(args.count);
  const bool stream = kHasModel && ShouldStream(model, args.count);
  for (size_t row = 0; row < end; row += kRow) {
    PrefetchAfter<R::kSlots>(row, end, args);
#pragma GCC unroll 4
    for (size_t j = 0; j < kRow; j += kWidth) {
      const size_t i = row + j;
      Floats slots[kMaxSlots];
      for (size_t s = 0; s != R::kSlots; ++s) slots[s] = Read(args.slots[s] + i);
      const Floats weight = Apply(rule, Read(args.sum + i), Read(args.master + i), slots);
      for (size_t s = 0; s != R::kSlots; ++s) Write(slots[s], args.slots[s] + i);
      Write(weight, args.master + i);
      if constexpr (kHasModel) Write(weight, model + i, stream);
    }
  }
  if (stream) hwy::FlushStream();
}

float Accumulate(SumMode mode, DType dtype, const void* gradient, float factor, float* sum,
                 size_t count) {
  return VisitElement(dtype, [&]<typename T>(T) {
    return AccumulateRows(mode, static_cast<const T*>(gradient), factor, sum, count, dtype);
  });
}

float SumOfSquares(const float* values, size_t count) {
  const size_t end = WholeRows(count);
  SquareLanes squares;
  for (size_t i = 0; i < end; i += kRow) squares.AddRow(values + i);
  return squares.Total(values + end, count - end);
}

void Narrow(const float* values, DType dtype, void* out, size_t count) {
  VisitElement(dtype, [&]<typename T>(T) { Convert(values, static_cast<T*>(out), count); });
}

void Widen(DType dtype, const void* values, float* out, size_t count) {
  VisitElement(dtype, [&]<typename T>(T) { Convert(static_cast<const T*>(values), out, count); });
}

void Update(const Rule& rule, const UpdateArgs& args) {
  VisitElement(args.model_dtype, [&]<typename T>(T) {
    std::visit(
        [&](const auto& chosen) { UpdateRows<T>(WithTrustRatio(chosen, args.trust_ratio), args); },
        rule);
  });
  reference::UpdateFrom(WholeRows(args.count), rule, args);
}

ProbedSquares Probe(const LambRule rule, const UpdateArgs args) {  // NOLINT(performance-*)
  const size_t end = WholeRows(args.count);
  SquareLanes weights;
  SquareLanes directions;
  for (size_t row = 0; row < end; row += kRow) {
    PrefetchAfter<LambRule::kSlots>(row, end, args);
    HWY_ALIGN float direction[kRow];
#pragma GCC unroll 4
    for (size_t j = 0; j < kRow; j += kWidth) {
      const size_t i = row + j;
      Floats slots[] = {Read(args.slots[0] + i), Read(args.slots[1] + i)};
      Write(Direction(rule, Read(args.sum + i), Read(args.master + i), slots), direction + j);
    }
    weights.AddRow(args.master + row);
    directions.AddRow(direction);
  }
  float rest[kRow];
  reference::DirectionsFrom(end, rule, args, rest);
  return {weights.Total(args.master + end, args.count - end),
          directions.Total(rest, args.count - end)};
}

int64_t Target() { return HWY_TARGET; }

}  // namespace
}  // namespace zerod::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zerod::kernels {

HWY_EXPORT(Accumulate);
HWY_EXPORT(SumOfSquares);
HWY_EXPORT(Narrow);
HWY_EXPORT(Widen);
HWY_EXPORT(Update);
HWY_EXPORT(Probe);
HWY_EXPORT(Target);

float Accumulate(SumMode mode, DType dtype, const void* gradient, float factor, float* sum,
                 size_t count) {
  return HWY_DYNAMIC_DISPATCH(Accumulate)(mode, dtype, gradient, factor, sum, count);
}

float SumOfSquares(const float* values, size_t count) {
  return HWY_DYNAMIC_DISPATCH(SumOfSquares)(values, count);
}

void Narrow(const float* values, DType dtype, void* out, size_t count) {
  HWY_DYNAMIC_DISPATCH(Narrow)(values, dtype, out, count);
}

void Widen(DType dtype, const void* values, float* out, size_t count) {
  HWY_DYNAMIC_DISPATCH(Widen)(dtype, values, out, count);
}

void Update(const Hyperparameters& hyperparameters, const UpdateArgs& args) {
  const Rule rule = PrepareRule(hyperparameters, args.sum_factor, args.update_count);
  HWY_DYNAMIC_DISPATCH(Update)(rule, args);
}

ProbedSquares Probe(const Hyperparameters& hyperparameters, const UpdateArgs& args) {
  const Rule rule = PrepareRule(hyperparameters, args.sum_factor, args.update_count);
  return HWY_DYNAMIC_DISPATCH(Probe)(std::get<LambRule>(rule), args);
}

std::string_view SimdTarget() { return hwy::TargetName(HWY_DYNAMIC_DISPATCH(Target)()); }

}  // namespace zerod::kernels
#endif
