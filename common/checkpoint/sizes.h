// How much of a job a checkpoint holds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/layout.h"

namespace zerod::checkpoint {

// Counts the tensor's arrays that are saved: the master and the slots.
int ArraysOf(const Layout& layout, const TensorLayout& tensor, bool without_frozen);
// Returns the size of so many elements, which is the same in each saved array.
size_t SavedBytes(const TensorLayout& tensor, int64_t elements);
// Returns the size of the whole job's values.
uint64_t CheckpointBytes(const Layout& layout, bool without_frozen);

}  // namespace zerod::checkpoint
