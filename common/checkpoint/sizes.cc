#include "common/checkpoint/sizes.h"

#include "common/access.h"

namespace zerod::checkpoint {

bool IsSaved(const TensorLayout& tensor, bool without_frozen) {
  return !without_frozen || tensor.kind() != v1::TENSOR_KIND_FROZEN;
}

uint64_t CheckpointBytes(const Layout& layout, bool without_frozen) {
  uint64_t bytes = 0;
  for (const TensorLayout& tensor : layout.tensors()) {
    if (!IsSaved(tensor, without_frozen)) continue;
    for (ArrayId array = kMaster; array < EndOfArrays(tensor); ++array) {
      bytes += tensor.elements() * SizeBytes(ArrayDType(tensor, array));
    }
  }
  return bytes;
}

}  // namespace zerod::checkpoint
