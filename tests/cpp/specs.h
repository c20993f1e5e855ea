// Short ways to write the protocol's messages, and seeded choices.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "common/tensor_set.h"
#include "zerod/v1/job.pb.h"

namespace zerod::test {

using Ids = std::vector<uint32_t>;

inline constexpr v1::TensorKind kTrainable = v1::TENSOR_KIND_TRAINABLE;
inline constexpr v1::TensorKind kFrozen = v1::TENSOR_KIND_FROZEN;
inline constexpr v1::TensorKind kBuffer = v1::TENSOR_KIND_BUFFER;

struct Tensor {
  std::vector<int64_t> shape;
  int64_t chunk_elements = 0;
  v1::TensorKind kind = kTrainable;
  v1::DType dtype = v1::DTYPE_FLOAT32;
};

// Tensors t0, t1 and so on, in one group, trained by SGD with a momentum buffer.
inline v1::JobSpec Spec(const std::vector<Tensor>& tensors) {
  v1::JobSpec spec;
  spec.set_groups(1);
  spec.mutable_rule()->set_name("sgd");
  spec.mutable_rule()->add_slots("momentum_buffer");
  for (const Tensor& tensor : tensors) {
    v1::TensorSpec& out = *spec.add_tensors();
    out.set_name("t" + std::to_string(spec.tensors_size() - 1));
    out.set_kind(tensor.kind);
    out.set_dtype(tensor.dtype);
    out.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
    out.set_chunk_elements(tensor.chunk_elements);
  }
  return spec;
}

inline v1::TensorSet SetOf(const Ids& ids) {
  TensorSet set;
  for (uint32_t id : ids) set.Add(id);
  return set.ToProto();
}

inline Ids IdsOf(const v1::TensorSet& set) { return TensorSet(set).Ids(); }

// The same sequence with every standard library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  // Both ends included.
  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % static_cast<uint64_t>(high - low + 1));
  }
  bool OneIn(int64_t n) { return Between(1, n) == 1; }

 private:
  std::mt19937_64 engine_;
};

}  // namespace zerod::test
