// kernels.h on Highway. This file includes itself once per instruction set. The loops take whole
// lines and leave what remains to the scalar reference.

// Memory bounds these kernels, so further targets would only add compile time. Vectors whose width
// is unknown at compile time also have no operators; Arm runs NEON.
#define HWY_DISABLED_TARGETS \
  ((HWY_AVX3 - 1) | HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <variant>

#include "kernels/elements.h"
#include "kernels/kernels.h"
#include "kernels/reference.h"
#include "kernels/rows.h"
#include "kernels/rules.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cc"
#include "hwy/foreach_target.h"  // must precede highway.h

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "kernels/cpu/convert-inl.h"
#include "kernels/cpu/shorts-inl.h"

HWY_BEFORE_NAMESPACE();
namespace zerod::kernels::HWY_NAMESPACE {
namespace {

constexpr size_t kLineBytes = 64;
constexpr size_t kLine = reference::Squares::kLanes;
static_assert(kLine % kWidth == 0);
static_assert(kLine * sizeof(float) == kLineBytes, "each line is prefetched once");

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

size_t WholeLines(size_t count) { return count - count % kLine; }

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

  HWY_INLINE void AddLine(const float* line) {
#pragma GCC unroll 16
    for (size_t p = 0; p < kParts; ++p) {
      const auto wide = hn::PromoteTo(Tag(), hn::LoadU(hn::Rebind<float, Tag>(), line + p * kPart));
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
  static constexpr size_t kParts = kLine / kPart;

  hn::Vec<Tag> parts_[kParts];
};

template <typename T>
float AccumulateLines(SumMode mode, const T* gradient, float factor, float* sum, size_t count,
                      DType dtype) {
  const size_t end = WholeLines(count);
  const bool stream = mode == SumMode::kStart && ShouldStream(sum, count);
  SquareLanes squares;
  for (size_t i = 0; i < end; i += kLine) {
    HWY_ALIGN float line[kLine];
#pragma GCC unroll 4
    for (size_t j = 0; j < kLine; j += kWidth) {
      Floats values = Splat<Floats>(factor) * Read(gradient + i + j);
      if (mode == SumMode::kAdd) values = Read(sum + i + j) + values;
      Write(values, sum + i + j, stream);
      Write(values, line + j);
    }
    squares.AddLine(line);
  }
  if (stream) hwy::FlushStream();
  reference::Accumulate(mode, dtype, gradient + end, factor, sum + end, count - end);
  return squares.Total(sum + end, count - end);
}

float Keep(const void* gradient, float factor, void* kept, size_t count) {
  const auto* const from = static_cast<const uint16_t*>(gradient);
  auto* const to = static_cast<uint16_t*>(kept);
  const size_t end = WholeLines(count);
  const bool stream = ShouldStream(to, count);
  SquareLanes squares;
  HWY_ALIGN float line[kLine];
  for (size_t i = 0; i < end; i += kLine) {
#pragma GCC unroll 4
    for (size_t j = 0; j < kLine; j += kWidth) {
      const Halves halves = hn::LoadU(HalfTag(), from + i + j);
      WriteLanes(halves, HalfTag(), to + i + j, stream);
      Write(Splat<Floats>(factor) * WidenLanes(BFloat16{}, halves), line + j);
    }
    squares.AddLine(line);
  }
  if (stream) hwy::FlushStream();
  std::copy(from + end, from + count, to + end);
  reference::kCodec.scale(from + end, factor, line, count - end);
  return squares.Total(line, count - end);
}

#if HWY_TARGET == HWY_SCALAR
RowCodec Codec() { return reference::kCodec; }
#else
#include "kernels/rows-inl.h"

void Scale(const void* gradient, float factor, float* sum, size_t count) {
  const auto* const from = static_cast<const BFloat16*>(gradient);
  const size_t end = WholeLines(count);
#pragma GCC unroll 4
  for (size_t i = 0; i < end; i += kWidth) Write(Splat<Floats>(factor) * Read(from + i), sum + i);
  for (size_t i = end; i < count; ++i) sum[i] = factor * ToFloat(from[i]);
}

void DecodeFull(const EncodedArray& array, size_t begin, float* values) {
  if (array.RowSize(begin) < kRowElements) return reference::kCodec.decode(array, begin, values);
  DecodeRow(FullRow(), array, begin, values);
}

void EncodeFull(const EncodedArray& array, size_t begin, const float* values, Noise noise) {
  if (array.RowSize(begin) < kRowElements) {
    return reference::kCodec.encode(array, begin, values, noise);
  }
  EncodeRow(FullRow(), array, begin, values, noise);
}

RowCodec Codec() { return {DecodeFull, EncodeFull, Scale}; }
#endif

template <typename From, typename To>
void Convert(const From* from, To* to, size_t count) {
  const size_t end = WholeLines(count);
  for (size_t i = 0; i < end; i += kWidth) Write(Read(from + i), to + i);
  for (size_t i = end; i < count; ++i) to[i] = FromFloat<To>(ToFloat(from[i]));
}

// The rules' loops wait for their divisions, so this costs nothing there.
template <size_t kSlots>
HWY_INLINE void PrefetchAfter(size_t line, const FloatSpan& span) {
#pragma GCC unroll 8
  for (size_t i = 0; i < FloatSpan::kArraysBesideSlots + kSlots; ++i) {
    hwy::Prefetch(span.ahead[i].start + line * span.ahead[i].width_bytes);
  }
}

// `rule` and `args` are copies so that no store can alias them and they stay in registers.
template <typename T, typename R>
void UpdateLines(const R rule, const FloatSpan args) {  // NOLINT(performance-*)
  constexpr bool kHasModel = !std::is_same_v<T, float>;
  T* const model = static_cast<T*>(args.model);
  const size_t end = WholeLines(args.count);
  const bool stream = kHasModel && ShouldStream(model, args.count);
  for (size_t line = 0; line < end; line += kLine) {
    PrefetchAfter<R::kSlots>(line, args);
#pragma GCC unroll 4
    for (size_t j = 0; j < kLine; j += kWidth) {
      const size_t i = line + j;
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
    return AccumulateLines(mode, static_cast<const T*>(gradient), factor, sum, count, dtype);
  });
}

float SumOfSquares(const float* values, size_t count) {
  const size_t end = WholeLines(count);
  SquareLanes squares;
  for (size_t i = 0; i < end; i += kLine) squares.AddLine(values + i);
  return squares.Total(values + end, count - end);
}

void Narrow(const float* values, DType dtype, void* out, size_t count) {
  VisitElement(dtype, [&]<typename T>(T) { Convert(values, static_cast<T*>(out), count); });
}

void Widen(DType dtype, const void* values, float* out, size_t count) {
  VisitElement(dtype, [&]<typename T>(T) { Convert(static_cast<const T*>(values), out, count); });
}

void Update(const Rule& rule, const UpdateArgs& args) {
  for (Rows rows(Codec(), args, SlotsOf(rule)); const FloatSpan* span = rows.Next();
       rows.Encode()) {
    VisitElement(span->model_dtype, [&]<typename T>(T) {
      std::visit([&](const auto& chosen) { UpdateLines<T>(chosen, *span); }, rule);
    });
    if (span->count % kLine != 0) reference::UpdateFrom(WholeLines(span->count), rule, *span);
  }
}

ProbedSquares Probe(const LambRule rule, const UpdateArgs& args) {
  SquareLanes weights;
  SquareLanes directions;
  HWY_ALIGN float direction[kLine];
  for (Rows rows(Codec(), args, LambRule::kSlots); const FloatSpan* next = rows.Next();) {
    const FloatSpan span = *next;
    const size_t end = WholeLines(span.count);
    for (size_t line = 0; line < end; line += kLine) {
      PrefetchAfter<LambRule::kSlots>(line, span);
#pragma GCC unroll 4
      for (size_t j = 0; j < kLine; j += kWidth) {
        const size_t i = line + j;
        Floats slots[] = {Read(span.slots[0] + i), Read(span.slots[1] + i)};
        Write(Direction(rule, Read(span.sum + i), Read(span.master + i), slots), direction + j);
      }
      weights.AddLine(span.master + line);
      directions.AddLine(direction);
    }
    if (const size_t rest = span.count - end; rest > 0) {  // Only the last span has one.
      reference::DirectionsFrom(end, rule, span, direction);
      return {weights.Total(span.master + end, rest), directions.Total(direction, rest)};
    }
  }
  return {weights.Total(nullptr, 0), directions.Total(nullptr, 0)};
}

int64_t Target() { return HWY_TARGET; }

}  // namespace
}  // namespace zerod::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zerod::kernels {

HWY_EXPORT(Accumulate);
HWY_EXPORT(Keep);
HWY_EXPORT(Codec);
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

float Keep(const void* gradient, float factor, void* kept, size_t count) {
  return HWY_DYNAMIC_DISPATCH(Keep)(gradient, factor, kept, count);
}

// It goes backwards, so that a row of floats overwrites only what has been read.
void WidenKept(float factor, void* kept, size_t count) {
  const RowCodec codec = HWY_DYNAMIC_DISPATCH(Codec)();
  for (size_t begin = count; begin > 0;) {
    uint16_t row[kRowElements];
    const size_t size = std::min<size_t>(begin, kRowElements);
    begin -= size;
    std::memcpy(row, static_cast<uint16_t*>(kept) + begin, size * sizeof(uint16_t));
    codec.scale(row, factor, static_cast<float*>(kept) + begin, size);
  }
}

void Decode(const EncodedArray& array, size_t begin, size_t count, float* out) {
  DecodeSpan(HWY_DYNAMIC_DISPATCH(Codec)(), array, begin, count, out);
}

void Encode(const EncodedArray& array, size_t begin, size_t count, const float* values) {
  EncodeSpan(HWY_DYNAMIC_DISPATCH(Codec)(), array, begin, count, values);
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
  HWY_DYNAMIC_DISPATCH(Update)(WithTrustRatio(rule, args.trust_ratio), args);
}

ProbedSquares Probe(const Hyperparameters& hyperparameters, const UpdateArgs& args) {
  const Rule rule = PrepareRule(hyperparameters, args.sum_factor, args.update_count);
  return HWY_DYNAMIC_DISPATCH(Probe)(std::get<LambRule>(rule), args);
}

std::string_view SimdTarget() { return hwy::TargetName(HWY_DYNAMIC_DISPATCH(Target)()); }

}  // namespace zerod::kernels
#endif
