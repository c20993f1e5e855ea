#include "client/fingerprints.h"

#include "common/hash.h"

namespace zerod::client {

void Fingerprints::Record(const Part& part, const std::byte* values) {
  hashes_[part.number] = Hash(values, part.size_bytes);
}

bool Fingerprints::Matches(const Part& part) const {
  return hashes_[part.number] == Hash(part.data, part.size_bytes);
}

}  // namespace zerod::client
