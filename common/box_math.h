// Arithmetic on boxes. Both boxes of a call must have the same number of dimensions.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "zerod/box.h"

namespace zerod {

int64_t Elements(const Box& box);

// It is safe to pass an `inner` that came from a client, with any rank and any values.
bool Contains(const Box& outer, const Box& inner);

// Returns nothing if the boxes have no element in common.
std::optional<Box> Intersect(const Box& a, const Box& b);

// Formats a box like "[0:4, 8:16]".
std::string ToString(const Box& box);

// Calls visit(index in outer, index in inner, count) for each stretch of `inner` that is contiguous
// in `outer`, both being row-major. `outer` must contain `inner`.
void ForEachSpan(const Box& outer, const Box& inner,
                 absl::FunctionRef<void(int64_t, int64_t, int64_t)> visit);

}  // namespace zerod
