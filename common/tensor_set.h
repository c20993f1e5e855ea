// A set of a job's tensors.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "zerod/v1/job.pb.h"

namespace zerod {

class TensorSet {
 public:
  TensorSet() = default;
  explicit TensorSet(const v1::TensorSet& message) : bits_(message.bits()) {}
  static TensorSet All(size_t tensors);

  bool Has(uint32_t tensor) const {
    return tensor / 8 < bits_.size() && (Byte(tensor / 8) >> (tensor % 8) & 1) != 0;
  }
  void Add(uint32_t tensor);
  void Add(const TensorSet& other);
  void Remove(const TensorSet& other);
  TensorSet Intersect(const TensorSet& other) const;
  bool Empty() const;
  // Whether every id is less than `tensors`.
  bool Within(uint32_t tensors) const;
  // Returns the ids in ascending order.
  std::vector<uint32_t> Ids() const;
  v1::TensorSet ToProto() const;

 private:
  uint8_t Byte(size_t index) const { return static_cast<uint8_t>(bits_[index]); }

  std::string bits_;
};

}  // namespace zerod
