// Loops that only move memory, to measure how fast the machine can.
#pragma once

#include <cstddef>
#include <cstdint>

namespace zerod::benchmarks {

enum class Traffic {
  kRead,
  kCopy,     // from the first half to the second, with streaming stores
  kInPlace,  // reads each line, changes it and writes it back
};

// Walks `streams` equal parts of the words side by side, prefetching or not, and returns the bytes
// loaded plus the bytes stored. `words` is 64-byte aligned and `count` a multiple of 32 * streams.
size_t MoveMemory(Traffic traffic, size_t streams, bool prefetch, uint32_t* words, size_t count);

}  // namespace zerod::benchmarks
