// Hashes of the weights that were fetched, to notice later changes without keeping a copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "client/parts.h"

namespace zerod::client {

class Fingerprints {
 public:
  explicit Fingerprints(int64_t chunks) : hashes_(chunks) {}

  // `values` are those of the whole chunk.
  void Record(const Part& part, const std::byte* values);
  // The part must be contiguous.
  bool Matches(const Part& part) const;

 private:
  std::vector<uint64_t> hashes_;
};

}  // namespace zerod::client
