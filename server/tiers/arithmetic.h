// The arithmetic on a chunk's memory. It runs at once on the host, or is queued for a GPU.
#pragma once

#include <cstddef>
#include <cstring>

#include "kernels/kernels.h"

namespace zerod::server {

// The methods are those of kernels.h. This class runs them on the host, and GpuQueue on a GPU.
class Arithmetic {
 public:
  // Receives a whole chunk's sums of squares. The host stores them here. A GPU keeps them in its
  // own memory, at `index`, which is the chunk's place among the shard's chunks on that GPU.
  struct Squares {
    float value = 0;
    kernels::ProbedSquares probed;
    uint32_t index = 0;
  };

  virtual ~Arithmetic() = default;

  virtual void Zero(void* start, size_t bytes) { std::memset(start, 0, bytes); }
  virtual void Copy(std::byte* to, const std::byte* from, size_t bytes) {
    std::memcpy(to, from, bytes);
  }
  // `squares` may be null.
  virtual void Accumulate(kernels::SumMode mode, DType dtype, const void* gradient, float factor,
                          float* sum, size_t count, Squares* squares) {
    const float value = kernels::Accumulate(mode, dtype, gradient, factor, sum, count);
    if (squares != nullptr) squares->value = value;
  }
  virtual void SumOfSquares(const float* values, size_t count, Squares& squares) {
    squares.value = kernels::SumOfSquares(values, count);
  }
  // In both, `hyperparameters` must outlive the work.
  virtual void Update(const Hyperparameters& hyperparameters, const kernels::UpdateArgs& args) {
    kernels::Update(hyperparameters, args);
  }
  virtual void Probe(const Hyperparameters& hyperparameters, const kernels::UpdateArgs& args,
                     Squares& squares) {
    squares.probed = kernels::Probe(hyperparameters, args);
  }
};

inline Arithmetic& OnHost() {
  static Arithmetic host;
  return host;
}

}  // namespace zerod::server
