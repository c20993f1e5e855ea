#include "common/hash.h"

#include <xxhash.h>
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>  // makes XXH3 choose its instruction set at run time
#endif

#include <new>

namespace zerod {

uint64_t Hash(const void* bytes, size_t size_bytes) { return XXH3_64bits(bytes, size_bytes); }

Hasher::Hasher() : state_(XXH3_createState(), [](XXH3_state_s* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

void Hasher::Add(const void* bytes, size_t size_bytes) {
  XXH3_64bits_update(state_.get(), bytes, size_bytes);
}

uint64_t Hasher::Finish() {
  const uint64_t hash = XXH3_64bits_digest(state_.get());
  XXH3_64bits_reset(state_.get());
  return hash;
}

}  // namespace zerod
