#include "kernels/reference.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/elements.h"

namespace zerod::kernels::reference {
namespace {

template <typename V>
V Splat(float value) {
  return value;
}

float Sqrt(float value) { return std::sqrt(value); }
float IfGreater(float a, float b, float x, float y) { return a > b ? x : y; }

#define ZEROD_RULE_FUNCTION inline
#include "kernels/rules-inl.h"

template <typename R>
void UpdateState(size_t begin, const R& rule, const UpdateArgs& args) {
  static_assert(R::kSlots <= kMaxSlots);
  for (size_t i = begin; i < args.count; ++i) {
    std::array<float, kMaxSlots> slots{};
    for (size_t s = 0; s != R::kSlots; ++s) slots[s] = args.slots[s][i];
    args.master[i] = Apply(rule, args.sum[i], args.master[i], slots.data());
    for (size_t s = 0; s != R::kSlots; ++s) args.slots[s][i] = slots[s];
  }
}

}  // namespace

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
  UpdateFrom(0, PrepareRule(hyperparameters, args.sum_factor, args.update_count), args);
}

ProbedSquares Probe(const Hyperparameters& hyperparameters, const UpdateArgs& args) {
  std::vector<float> directions(args.count);
  const Rule rule = PrepareRule(hyperparameters, args.sum_factor, args.update_count);
  DirectionsFrom(0, std::get<LambRule>(rule), args, directions.data());
  return {SumOfSquares(args.master, args.count), SumOfSquares(directions.data(), args.count)};
}

void DirectionsFrom(size_t begin, const LambRule& rule, const UpdateArgs& args, float* out) {
  for (size_t i = begin; i < args.count; ++i) {
    std::array slots{args.slots[0][i], args.slots[1][i]};
    out[i - begin] = Direction(rule, args.sum[i], args.master[i], slots.data());
  }
}

void UpdateFrom(size_t begin, const Rule& rule, const UpdateArgs& args) {
  std::visit(
      [&](const auto& chosen) {
        UpdateState(begin, WithTrustRatio(chosen, args.trust_ratio), args);
      },
      rule);
  if (args.model_dtype == DType::kFloat32) return;
  Narrow(args.master + begin, args.model_dtype,
         static_cast<std::byte*>(args.model) + begin * SizeBytes(args.model_dtype),
         args.count - begin);
}

}  // namespace zerod::kernels::reference
