// The arithmetic of a step, on one contiguous span of elements in host memory.
//
// Every function gives the same bits on every CPU, needs no more than element alignment, allocates
// nothing and is safe to call from many threads on disjoint memory. Results are visible to other
// threads on return. Each DType must be IsTrainable, and the arrays of one call must not overlap.
//
// Where arithmetic yields a NaN it does so on every CPU, but its sign and payload may differ.
// Threads must keep the default floating-point environment: round to nearest, subnormals kept.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "kernels/encodings.h"
#include "zerod/dtype.h"
#include "zerod/optimizer.h"

namespace zerod::kernels {

enum class SumMode {
  kStart,  // sum = factor * gradient; the old contents are not read
  kAdd,    // sum += factor * gradient
};

// Returns SumOfSquares of the new sum, so that the norm costs no pass of its own.
float Accumulate(SumMode mode, DType dtype, const void* gradient, float factor, float* sum,
                 size_t count);

// Copies a bfloat16 gradient that is the whole sum so far, and returns what Accumulate would.
float Keep(const void* gradient, float factor, void* kept, size_t count);
// Turns what Keep wrote into the sum that Accumulate would have written at the same address.
void WidenKept(float factor, void* kept, size_t count);

// The result is not finite if any value is not, or if it exceeds the range of float.
float SumOfSquares(const float* values, size_t count);

// Rounds to nearest, ties to even. A NaN keeps its sign and as much of its payload as fits; it
// becomes quiet when narrowed, or widened from float16.
void Narrow(const float* values, DType dtype, void* out, size_t count);
void Widen(DType dtype, const void* values, float* out, size_t count);

// These read and write `count` elements from `begin` on. Encode rounds to nearest, and also writes
// the weights of a remainder.
void Decode(const EncodedArray& array, size_t begin, size_t count, float* out);
void Encode(const EncodedArray& array, size_t begin, size_t count, const float* values);

struct UpdateArgs {
  const void* sum = nullptr;
  float sum_factor = 1;  // gradient = sum_factor * sum: the mean and the clip in one
  void* master = nullptr;
  std::array<void*, kMaxSlots> slots{};  // those that the hyperparameters use, in order
  DType model_dtype = DType::kFloat32;
  void* model = nullptr;     // receives the new weights; unused for kFloat32, where it is `master`
  int64_t update_count = 1;  // of this tensor, this update included
  size_t count = 0;
  float trust_ratio = 1;  // of this tensor
  Encodings encodings = {};
  Noise noise = {};  // from this span's first element on
  // If set, `sum` is what Keep wrote, with this factor. Only the host's kernels take such a sum.
  std::optional<float> kept_factor = std::nullopt;
  // If set, the new weights of a 16-bit model go here, and nothing else changes. Only for the host.
  void* preview = nullptr;
};

// Scales, applies the rule and encodes, in one pass over memory. `master` may be `sum`.
void Update(const Hyperparameters& hyperparameters, const UpdateArgs& args);

struct ProbedSquares {
  float weights = 0;
  float direction = 0;
};

// Returns the SumOfSquares of the masters and of Update's direction, for a rule that needs tensor
// norms. It writes nothing.
ProbedSquares Probe(const Hyperparameters& hyperparameters, const UpdateArgs& args);

// The instruction set that run-time dispatch chose, such as "AVX2".
std::string_view SimdTarget();

}  // namespace zerod::kernels
