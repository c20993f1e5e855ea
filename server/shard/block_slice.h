// A shard's arrays, cut into slices that travel to a file or to another daemon.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "server/shard/store.h"

namespace zerod::server {

// A slice is one array of some chunks of one batch. It fits in a frame, and has one name.
struct BlockSlice {
  // When a slice is packed, each chunk's values start at a multiple of the alignment.
  size_t SizeBytes(size_t alignment_bytes) const;
  // These copy the values out of the store and into it. Nothing else may change them meanwhile.
  absl::Status Pack(const Store& store, size_t alignment_bytes, std::byte* out) const;
  absl::Status Unpack(Store& store, size_t alignment_bytes, const std::byte* values) const;

  ArrayId array = kMaster;
  std::vector<Chunk*> chunks;
};

// Appends the slices of one array of these chunks, which must be in ascending order.
void AddSlices(std::span<Chunk* const> chunks, ArrayId array, std::vector<BlockSlice>& slices);

// Returns the slices of the chunks' masters, and then those of each slot.
std::vector<BlockSlice> SliceState(std::vector<Chunk*> chunks);

}  // namespace zerod::server
