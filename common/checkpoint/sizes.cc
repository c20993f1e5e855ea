#include "common/checkpoint/sizes.h"

#include "common/access.h"

namespace zerod::checkpoint {

int ArraysOf(const Layout& layout, const TensorLayout& tensor, bool without_frozen) {
  if (tensor.trainable()) return 1 + layout.rule().slots_size();
  return without_frozen && tensor.kind() == v1::TENSOR_KIND_FROZEN ? 0 : 1;
}

size_t SavedBytes(const TensorLayout& tensor, int64_t elements) {
  return elements * SizeBytes(ArrayDType(tensor, kMaster));
}

uint64_t CheckpointBytes(const Layout& layout, bool without_frozen) {
  uint64_t bytes = 0;
  for (const TensorLayout& tensor : layout.tensors()) {
    bytes += ArraysOf(layout, tensor, without_frozen) * SavedBytes(tensor, tensor.elements());
  }
  return bytes;
}

}  // namespace zerod::checkpoint
