// The scalar twin of kernels.h, which defines the bits that every backend must give.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/rows.h"
#include "kernels/rules.h"

namespace zerod::kernels::reference {

extern const RowCodec kCodec;

// The order of a sum of squares: element i goes to lane i % kLanes, and the lanes are then added
// first to last. A float's square is exact in double, so fusing it with the add changes nothing.
struct Squares {
  static constexpr size_t kLanes = 16;

  // `values` must start at a multiple of kLanes in the whole span.
  void Add(const float* values, size_t count);
  float Total() const;

  std::array<double, kLanes> lanes{};
};

float Accumulate(SumMode mode, DType dtype, const void* gradient, float factor, float* sum,
                 size_t count);
float SumOfSquares(const float* values, size_t count);
void Narrow(const float* values, DType dtype, void* out, size_t count);
void Widen(DType dtype, const void* values, float* out, size_t count);
void Update(const Hyperparameters& hyperparameters, const UpdateArgs& args);
void UpdateBy(const Rule& rule, const UpdateArgs& args);
ProbedSquares Probe(const Hyperparameters& hyperparameters, const UpdateArgs& args);

// The values whose squares Probe sums.
struct ProbedValues {
  std::vector<float> weights;
  std::vector<float> directions;
};
ProbedValues ValuesToProbe(const LambRule& rule, const UpdateArgs& args);

// Writes the directions of the span's elements from `begin` on.
void DirectionsFrom(size_t begin, const LambRule& rule, const FloatSpan& span, float* out);
// Updates the span's elements from `begin` on.
void UpdateFrom(size_t begin, const Rule& rule, const FloatSpan& span);

}  // namespace zerod::kernels::reference
