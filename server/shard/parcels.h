// A shard's lasting state, cut up for carrying: to a file as its daemon stops, or to another
// daemon.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/shard/store.h"

namespace zerod::server {

// One array of some chunks of one batch. It fits in a frame.
struct Parcel {
  // With each chunk's values starting at a multiple of the alignment.
  size_t SizeBytes(size_t alignment_bytes) const;

  ArrayId array = kMaster;
  std::vector<Chunk*> chunks;
};

std::vector<Chunk*> Select(std::span<Chunk> chunks, absl::FunctionRef<bool(Chunk&)> is_wanted);

// Of that array of all the chunks, which are in order.
void AddParcels(std::span<Chunk* const> chunks, ArrayId array, std::vector<Parcel>& parcels);

// First all masters, and then each slot in turn, in the order of the chunks.
std::vector<Parcel> CutParcels(const Layout& layout, std::vector<Chunk*> chunks);

// Nothing else may change the store meanwhile.
absl::Status Pack(const Store& store, const Parcel& parcel, size_t alignment_bytes, std::byte* out);
absl::Status Unpack(Store& store, const Parcel& parcel, size_t alignment_bytes,
                    const std::byte* values);

}  // namespace zerod::server
