#include "common/box_math.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace zerod {

int64_t Elements(const Box& box) {
  int64_t elements = 1;
  for (int64_t extent : box.extent) elements *= extent;
  return elements;
}

bool Contains(const Box& outer, const Box& inner) {
  const size_t rank = outer.extent.size();
  if (inner.offset.size() != rank || inner.extent.size() != rank) return false;
  for (size_t d = 0; d < rank; ++d) {
    if (inner.offset[d] < outer.offset[d] || inner.extent[d] < 0 ||
        inner.extent[d] > outer.offset[d] + outer.extent[d] - inner.offset[d]) {
      return false;
    }
  }
  return true;
}

std::optional<Box> Intersect(const Box& a, const Box& b) {
  Box shared = a;
  for (size_t d = 0; d < a.extent.size(); ++d) {
    shared.offset[d] = std::max(a.offset[d], b.offset[d]);
    shared.extent[d] =
        std::min(a.offset[d] + a.extent[d], b.offset[d] + b.extent[d]) - shared.offset[d];
    if (shared.extent[d] <= 0) return std::nullopt;
  }
  return shared;
}

std::string ToString(const Box& box) {
  std::string text = "[";
  for (size_t d = 0; d < std::min(box.offset.size(), box.extent.size()); ++d) {
    // The sum is unsigned, since a client's box may overflow.
    const auto end = static_cast<int64_t>(static_cast<uint64_t>(box.offset[d]) + box.extent[d]);
    absl::StrAppend(&text, d > 0 ? ", " : "", box.offset[d], ":", end);
  }
  return text + "]";
}

void ForEachSpan(const Box& outer, const Box& inner,
                 absl::FunctionRef<void(int64_t, int64_t, int64_t)> visit) {
  // A span covers the innermost dimensions that `inner` has whole, and one more.
  const size_t rank = inner.extent.size();
  size_t first = rank;
  int64_t run = 1;
  while (first > 0) {
    --first;
    run *= inner.extent[first];
    if (inner.extent[first] != outer.extent[first]) break;
  }
  const int64_t elements = Elements(inner);
  for (int64_t done = 0; done < elements; done += run) {
    int64_t index = 0;
    int64_t stride = 1;
    int64_t rest = done / run;
    for (size_t d = rank; d-- > 0;) {
      int64_t position = inner.offset[d] - outer.offset[d];
      if (d < first) {
        position += rest % inner.extent[d];
        rest /= inner.extent[d];
      }
      index += position * stride;
      stride *= outer.extent[d];
    }
    visit(index, done, run);
  }
}

}  // namespace zerod
