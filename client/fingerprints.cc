#include "client/fingerprints.h"

#include <xxhash.h>
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>  // makes XXH3 choose its instruction set at run time
#endif

namespace zerod::client {

uint64_t Fingerprint(const void* values, size_t size_bytes) {
  return XXH3_64bits(values, size_bytes);
}

void Fingerprints::Record(const Part& part, const std::byte* values) {
  hashes_[part.number] = Fingerprint(values, part.size_bytes);
}

bool Fingerprints::Matches(const Part& part) const {
  return hashes_[part.number] == Fingerprint(part.data, part.size_bytes);
}

}  // namespace zerod::client
