// How much of a job a checkpoint holds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/layout.h"

namespace zerod::checkpoint {

// The master and the slots that are saved.
int ArraysOf(const Layout& layout, const TensorLayout& tensor, bool without_frozen);
// The same for each of its saved arrays.
size_t SavedBytes(const TensorLayout& tensor, int64_t elements);
// The values of the whole job.
uint64_t CheckpointBytes(const Layout& layout, bool without_frozen);

}  // namespace zerod::checkpoint
