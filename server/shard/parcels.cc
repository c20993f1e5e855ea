#include "server/shard/parcels.h"

#include <algorithm>

#include "common/protocol.h"
#include "common/status.h"

namespace zerod::server {

size_t Parcel::SizeBytes(size_t alignment_bytes) const {
  size_t bytes = 0;
  for (const Chunk* chunk : chunks)
    bytes = AlignUp(bytes, alignment_bytes) + chunk->SizeBytes(array);
  return bytes;
}

std::vector<Parcel> CutParcels(const Store& store,
                               absl::FunctionRef<bool(const Chunk&)> is_wanted) {
  constexpr size_t kMostChunks = kFrameHeaderBytes / 64;
  std::vector<Parcel> parcels;
  for (ArrayId array = kMaster; array < store.layout().rule().slots_size(); ++array) {
    size_t bytes = 0;
    for (Chunk& chunk : store.chunks()) {
      if (!is_wanted(chunk) || (array != kMaster && !chunk.tensor().trainable())) continue;
      const size_t more_bytes = AlignUp(chunk.SizeBytes(array), kPieceAlignmentBytes);
      const Parcel* const last = parcels.empty() ? nullptr : &parcels.back();
      if (last == nullptr || last->array != array ||
          last->chunks.back()->batch() != chunk.batch() || last->chunks.size() == kMostChunks ||
          bytes + more_bytes > kFrameBytes) {
        parcels.push_back({array});
        bytes = 0;
      }
      parcels.back().chunks.push_back(&chunk);
      bytes += more_bytes;
    }
  }
  return parcels;
}

absl::Status Pack(const Store& store, const Parcel& parcel, size_t alignment_bytes,
                  std::byte* out) {
  Access access{.batch = parcel.chunks.front()->batch()};
  for (const Chunk* chunk : parcel.chunks) access.read |= chunk->PlanesToRead(parcel.array);
  ZEROD_ASSIGN_OR_RETURN(const Tier::Hold hold, store.tier().Acquire(access));
  for (const Chunk* chunk : parcel.chunks) {
    std::ranges::copy(chunk->Values(hold.blocks, parcel.array), out);
    out += AlignUp(chunk->SizeBytes(parcel.array), alignment_bytes);
  }
  return absl::OkStatus();
}

absl::Status Unpack(Store& store, const Parcel& parcel, size_t alignment_bytes,
                    const std::byte* values) {
  Access access{.batch = parcel.chunks.front()->batch()};
  for (const Chunk* chunk : parcel.chunks) access.read |= chunk->PlanesToWrite(parcel.array);
  access.written = access.read;
  ZEROD_ASSIGN_OR_RETURN(const Tier::Hold hold, store.tier().Acquire(access));
  for (Chunk* chunk : parcel.chunks) {
    chunk->Write(hold.blocks, parcel.array, std::nullopt, values);
    values += AlignUp(chunk->SizeBytes(parcel.array), alignment_bytes);
  }
  return absl::OkStatus();
}

}  // namespace zerod::server
