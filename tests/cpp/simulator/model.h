// The tensors of the simulator's job, and how amendments change them.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "tests/cpp/specs.h"

namespace zerod::test::sim {

// The simulator numbers tensors and chunks in one fixed order, whatever ids the job gives them.
// Tensors 0 and 1 are trainable, 2 is a buffer, and 3 is frozen.
inline constexpr std::array kKinds{kTrainable, kTrainable, kBuffer, kFrozen};
inline constexpr uint32_t kTrainableTensors = 2;
inline constexpr std::array<uint32_t, 5> kFirstChunk{0, 4, 6, 7, 9};
inline constexpr uint32_t kTrainableChunks = kFirstChunk[kTrainableTensors];
inline constexpr uint32_t kBufferChunk = kFirstChunk[2];
inline constexpr uint32_t kChunks = kFirstChunk.back();
inline constexpr uint32_t kChunkElements = 2;

inline uint32_t TensorOf(uint32_t chunk) {
  return chunk < kTrainableChunks ? chunk / kFirstChunk[1] : chunk == kBufferChunk ? 2 : 3;
}
inline uint32_t TensorNamed(const std::string& name) { return name[1] - '0'; }

// Says which tensors the job has, and their ids. A job starts without the frozen tensor. The first
// amendment adds it, and every amendment gives each tensor another id.
class Model {
 public:
  Model() = default;
  explicit Model(const v1::JobSpec& spec) : Model(spec.tensors_size(), spec.tensors(0).name()) {}
  Model(size_t tensors, const std::string& first_name)
      : size_(tensors), first_(TensorNamed(first_name)) {}

  uint32_t size() const { return size_; }
  uint32_t TensorWith(uint32_t id) const { return (first_ + id) % size_; }
  uint32_t IdOf(uint32_t tensor) const { return (tensor + size_ - first_) % size_; }

  v1::TensorSet AllTensors() const { return size_ == 3 ? SetOf({0, 1, 2}) : SetOf({0, 1, 2, 3}); }

  // Returns the chunks in the order in which a Placement counts them.
  Ids Chunks() const {
    Ids chunks;
    for (uint32_t i = 0; i < kFirstChunk[size_]; ++i) {
      chunks.push_back((kFirstChunk[first_] + i) % kFirstChunk[size_]);
    }
    return chunks;
  }

  v1::JobSpec ToSpec() const {
    v1::JobSpec spec = Spec({});
    for (uint32_t id = 0; id < size_; ++id) {
      const uint32_t tensor = TensorWith(id);
      v1::TensorSpec& out = *spec.add_tensors();
      out.set_name("t" + std::to_string(tensor));
      out.set_kind(kKinds[tensor]);
      out.set_dtype(v1::DTYPE_FLOAT32);
      out.add_shape(int64_t{kFirstChunk[tensor + 1] - kFirstChunk[tensor]} * kChunkElements);
      out.set_chunk_elements(kChunkElements);
    }
    return spec;
  }

  Model Amended() const {
    Model next;
    next.size_ = kKinds.size();
    next.first_ = (first_ + next.size_ - 1) % next.size_;
    return next;
  }

 private:
  uint32_t size_ = 3;
  uint32_t first_ = 0;  // the tensor whose id is 0
};

}  // namespace zerod::test::sim
