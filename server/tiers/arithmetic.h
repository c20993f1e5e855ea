// What a step does to a chunk's memory, wherever that is: at once on the host, or queued for a GPU.
#pragma once

#include <cstddef>
#include <cstring>

#include "kernels/kernels.h"

namespace zerod::server {

// As in kernels.h. This class is the host's.
class Arithmetic {
 public:
  // Where a whole chunk's sums of squares go.
  struct Squares {
    float value = 0;  // the host's
    kernels::ProbedSquares probed;
    uint32_t index = 0;  // among the shard's chunks on its GPU, which keeps the last values itself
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
  // `hyperparameters` must stay until the work is done.
  virtual void Update(const Hyperparameters& hyperparameters, const kernels::UpdateArgs& args) {
    kernels::Update(hyperparameters, args);
  }
  // The same, of which it needs a Lamb.
  virtual void Probe(const Hyperparameters& hyperparameters, const kernels::UpdateArgs& args,
                     Squares& squares) {
    squares.probed = kernels::Probe(std::get<Lamb>(hyperparameters), args);
  }
};

inline Arithmetic& OnHost() {
  static Arithmetic host;
  return host;
}

}  // namespace zerod::server
