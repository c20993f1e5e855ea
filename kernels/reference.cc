#include "kernels/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/elements.h"
#include "kernels/short.h"

namespace zerod::kernels::reference {
namespace {

template <typename V>
V Splat(float value) {
  return value;
}

float Sqrt(float value) { return std::sqrt(value); }
float IfGreater(float a, float b, float x, float y) { return a > b ? x : y; }

using namespace scalar;  // NOLINT(google-build-using-namespace)

#define ZEROD_RULE_FUNCTION inline
#include "kernels/rows-inl.h"
#include "kernels/rules-inl.h"

// One thread holds all of a row.
struct WholeRow : ElementAccess {
  static constexpr size_t kMostSize = kRowElements;

  size_t size() const { return count; }
  static int Index(size_t i) { return static_cast<int>(i); }
  static bool Any(Shorts mask) { return mask.value != 0; }
  static int Largest(Shorts a) { return a.value; }

  size_t count;
};

void DecodeWhole(const EncodedArray& array, size_t begin, float* values) {
  DecodeRow(WholeRow{.count = array.RowSize(begin)}, array, begin, values);
}

void EncodeWhole(const EncodedArray& array, size_t begin, const float* values, Noise noise) {
  EncodeRow(WholeRow{.count = array.RowSize(begin)}, array, begin, values, noise);
}

void Scale(const void* gradient, float factor, float* sum, size_t count) {
  reference::Accumulate(SumMode::kStart, DType::kBFloat16, gradient, factor, sum, count);
}

template <typename R>
void UpdateState(size_t begin, const R& rule, const FloatSpan& span) {
  static_assert(R::kSlots <= kMaxSlots);
  for (size_t i = begin; i < span.count; ++i) {
    std::array<float, kMaxSlots> slots{};
    for (size_t s = 0; s != R::kSlots; ++s) slots[s] = span.slots[s][i];
    span.master[i] = Apply(rule, span.sum[i], span.master[i], slots.data());
    for (size_t s = 0; s != R::kSlots; ++s) span.slots[s][i] = slots[s];
  }
}

}  // namespace

const RowCodec kCodec{DecodeWhole, EncodeWhole, Scale};

void Squares::Add(const float* values, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const double value = values[i];
    lanes[i % kLanes] += value * value;
  }
}

float Squares::Total() const {
  return static_cast<float>(std::accumulate(lanes.begin(), lanes.end(), 0.0));
}

float Accumulate(SumMode mode, DType dtype, const void* gradient, float factor, float* sum,
                 size_t count) {
  VisitElement(dtype, [&]<typename T>(T) {
    for (size_t i = 0; i < count; ++i) {
      const float term = factor * ToFloat(static_cast<const T*>(gradient)[i]);
      sum[i] = mode == SumMode::kStart ? term : sum[i] + term;
    }
  });
  return SumOfSquares(sum, count);
}

float SumOfSquares(const float* values, size_t count) {
  Squares squares;
  squares.Add(values, count);
  return squares.Total();
}

void Narrow(const float* values, DType dtype, void* out, size_t count) {
  VisitElement(dtype, [&]<typename T>(T) {
    for (size_t i = 0; i < count; ++i) static_cast<T*>(out)[i] = FromFloat<T>(values[i]);
  });
}

void Widen(DType dtype, const void* values, float* out, size_t count) {
  VisitElement(dtype, [&]<typename T>(T) {
    for (size_t i = 0; i < count; ++i) out[i] = ToFloat(static_cast<const T*>(values)[i]);
  });
}

void Update(const Hyperparameters& hyperparameters, const UpdateArgs& args) {
  UpdateBy(PrepareRule(hyperparameters, args.sum_factor, args.update_count), args);
}

void UpdateBy(const Rule& rule, const UpdateArgs& args) {
  const Rule of_tensor = WithTrustRatio(rule, args.trust_ratio);
  for (Rows rows(kCodec, args, SlotsOf(rule)); const FloatSpan* span = rows.Next(); rows.Encode()) {
    UpdateFrom(0, of_tensor, *span);
  }
}

ProbedSquares Probe(const Hyperparameters& hyperparameters, const UpdateArgs& args) {
  const Rule rule = PrepareRule(hyperparameters, args.sum_factor, args.update_count);
  const auto [weights, directions] = ValuesToProbe(std::get<LambRule>(rule), args);
  return {SumOfSquares(weights.data(), args.count), SumOfSquares(directions.data(), args.count)};
}

ProbedValues ValuesToProbe(const LambRule& rule, const UpdateArgs& args) {
  ProbedValues values{.weights = {}, .directions = std::vector<float>(args.count)};
  for (Rows rows(kCodec, args, LambRule::kSlots); const FloatSpan* span = rows.Next();) {
    DirectionsFrom(0, rule, *span, &values.directions[values.weights.size()]);
    values.weights.insert(values.weights.end(), span->master, span->master + span->count);
  }
  return values;
}

void DirectionsFrom(size_t begin, const LambRule& rule, const FloatSpan& span, float* out) {
  for (size_t i = begin; i < span.count; ++i) {
    std::array slots{span.slots[0][i], span.slots[1][i]};
    out[i - begin] = Direction(rule, span.sum[i], span.master[i], slots.data());
  }
}

void UpdateFrom(size_t begin, const Rule& rule, const FloatSpan& span) {
  std::visit([&](const auto& chosen) { UpdateState(begin, chosen, span); }, rule);
  if (span.model_dtype == DType::kFloat32) return;
  Narrow(span.master + begin, span.model_dtype,
         static_cast<std::byte*>(span.model) + begin * SizeBytes(span.model_dtype),
         span.count - begin);
}

}  // namespace zerod::kernels::reference
