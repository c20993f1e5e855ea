#include "common/tensor_set.h"

#include <algorithm>

namespace zerod {

TensorSet TensorSet::All(size_t tensors) {
  TensorSet all;
  for (uint32_t tensor = 0; tensor < tensors; ++tensor) all.Add(tensor);
  return all;
}

void TensorSet::Add(uint32_t tensor) {
  if (bits_.size() <= tensor / 8) bits_.resize(tensor / 8 + 1);
  bits_[tensor / 8] = static_cast<char>(Byte(tensor / 8) | 1U << (tensor % 8));
}

void TensorSet::Add(const TensorSet& other) {
  bits_.resize(std::max(bits_.size(), other.bits_.size()));
  for (size_t i = 0; i < other.bits_.size(); ++i) {
    bits_[i] = static_cast<char>(Byte(i) | other.Byte(i));
  }
}

void TensorSet::Remove(const TensorSet& other) {
  for (size_t i = 0; i < std::min(bits_.size(), other.bits_.size()); ++i) {
    bits_[i] = static_cast<char>(Byte(i) & ~other.Byte(i));
  }
}

TensorSet TensorSet::Intersect(const TensorSet& other) const {
  TensorSet both;
  both.bits_.resize(std::min(bits_.size(), other.bits_.size()));
  for (size_t i = 0; i < both.bits_.size(); ++i) {
    both.bits_[i] = static_cast<char>(Byte(i) & other.Byte(i));
  }
  return both;
}

bool TensorSet::Empty() const { return bits_.find_first_not_of('\0') == std::string::npos; }

bool TensorSet::Within(uint32_t tensors) const {
  if (bits_.size() > (tensors + size_t{7}) / 8) return false;
  for (size_t tensor = tensors; tensor < bits_.size() * 8; ++tensor) {
    if (Has(tensor)) return false;
  }
  return true;
}

std::vector<uint32_t> TensorSet::Ids() const {
  std::vector<uint32_t> ids;
  for (uint32_t tensor = 0; tensor < bits_.size() * 8; ++tensor) {
    if (Has(tensor)) ids.push_back(tensor);
  }
  return ids;
}

v1::TensorSet TensorSet::ToProto() const {
  v1::TensorSet message;
  message.set_bits(bits_);
  return message;
}

}  // namespace zerod
