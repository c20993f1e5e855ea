// A rectangular part of a tensor.
#pragma once

#include <cstdint>
#include <vector>

namespace zerod {

// Both vectors have one entry for each dimension of the tensor.
struct Box {
  std::vector<int64_t> offset;
  std::vector<int64_t> extent;
};

}  // namespace zerod
