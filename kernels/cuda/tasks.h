// What the CUDA kernels are given. Plain data, so that it compiles without CUDA.
//
// A launch takes many tasks, each for one span of a GPU's own memory. They run in no order, so what
// one writes, no other of the same call may touch. Any element alignment will do; spans whose
// pointers are all multiples of 16 bytes are accessed 16 bytes at a time. The bits are those of
// kernels/reference.h, but for the order in which squares are added.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/kernels.h"

namespace zerod::kernels::cuda {

inline constexpr size_t kMaxTaskElements = size_t{1} << 18;
inline constexpr size_t kMaxTaskBytes = size_t{1} << 20;

// A sum of squares is one double for each tile that the span reaches into. Each is summed in a
// fixed order, and the host adds them first to last.
inline constexpr size_t kTileElements = size_t{1} << 13;
inline constexpr size_t kTiles = kMaxTaskElements / kTileElements;

inline float AddTiles(const double* tiles, size_t count) {
  double total = 0;
  for (size_t tile = 0; tile * kTileElements < count; ++tile) total += tiles[tile];
  return static_cast<float>(total);
}

struct AccumulateTask {
  const void* gradient;
  float* sum;
  double* tiles;  // of the new sum; may be null
  float factor;
  uint32_t count;
  DType dtype;
  SumMode mode;
};

struct NormTask {
  const float* values;
  double* tiles;
  uint32_t count;
};

// The fields are those of UpdateArgs. `master` may be `sum`. A probe writes none of the arrays.
struct UpdateTask {
  const float* sum;
  void* master;
  std::array<void*, kMaxSlots> slots;
  void* model;
  uint32_t count;
  float trust_ratio = 1;
  Encodings encodings = {};
  Noise noise = {};
};

// A probe's tiles are twice as long, and each has two doubles: the weights' and the direction's.
inline constexpr size_t kProbeTileElements = 2 * kTileElements;

inline ProbedSquares AddProbeTiles(const double* tiles, size_t count) {
  double weights = 0;
  double direction = 0;
  for (size_t tile = 0; tile * kProbeTileElements < count; ++tile) {
    weights += tiles[2 * tile];
    direction += tiles[2 * tile + 1];
  }
  return {static_cast<float>(weights), static_cast<float>(direction)};
}

struct ProbeTask {
  UpdateTask arrays;
  double* tiles;
};

struct CopyTask {
  std::byte* to;
  const std::byte* from;
  uint32_t bytes;
};

// Adds HashWord of each little-endian word of 8 bytes to `*hash`; the last is padded with zeros.
// Tasks may share a `hash`.
struct HashTask {
  const std::byte* values;
  uint64_t* hash;
  uint64_t first_word;  // the index of this span's first word
  uint32_t bytes;
};

// For each index it is one-to-one, so a change of one word always changes the sum.
constexpr uint64_t HashWord(uint64_t word, uint64_t index) {
  word += (index + 1) * 0x9E3779B97F4A7C15;
  word = (word ^ (word >> 32)) * 0xD6E8FEB86659FD93;
  word = (word ^ (word >> 32)) * 0xD6E8FEB86659FD93;
  return word ^ (word >> 32);
}

}  // namespace zerod::kernels::cuda
