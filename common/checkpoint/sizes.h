// How much of a job a checkpoint holds.
#pragma once

#include <cstdint>

#include "common/layout.h"

namespace zerod::checkpoint {

bool IsSaved(const TensorLayout& tensor, bool without_frozen);
// Returns the size of the whole job's values.
uint64_t CheckpointBytes(const Layout& layout, bool without_frozen);

}  // namespace zerod::checkpoint
