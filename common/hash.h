// XXH3, 64 bits, with no seed. Checkpoints store these values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

struct XXH3_state_s;

namespace zerod {

uint64_t Hash(const void* bytes, size_t size_bytes);

// Computes the same hash as Hash, of bytes that come in parts.
class Hasher {
 public:
  Hasher();

  void Add(const void* bytes, size_t size_bytes);
  // Returns the hash, and resets the hasher.
  uint64_t Finish();

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace zerod
