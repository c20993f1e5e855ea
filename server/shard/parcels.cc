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

std::vector<Chunk*> Select(std::span<Chunk> chunks, absl::FunctionRef<bool(Chunk&)> is_wanted) {
  std::vector<Chunk*> wanted;
  for (Chunk& chunk : chunks) {
    if (is_wanted(chunk)) wanted.push_back(&chunk);
  }
  return wanted;
}

void AddParcels(std::span<Chunk* const> chunks, ArrayId array, std::vector<Parcel>& parcels) {
  constexpr size_t kMostChunks = kFrameHeaderBytes / 64;
  size_t bytes = 0;
  for (Chunk* chunk : chunks) {
    const size_t more_bytes = AlignUp(chunk->SizeBytes(array), kPieceAlignmentBytes);
    const Parcel* const last = parcels.empty() ? nullptr : &parcels.back();
    if (last == nullptr || last->array != array || last->chunks.back()->batch() != chunk->batch() ||
        last->chunks.size() == kMostChunks || bytes + more_bytes > kFrameBytes) {
      parcels.push_back({array});
      bytes = 0;
    }
    parcels.back().chunks.push_back(chunk);
    bytes += more_bytes;
  }
}

std::vector<Parcel> CutParcels(const Layout& layout, std::vector<Chunk*> chunks) {
  std::vector<Parcel> parcels;
  AddParcels(chunks, kMaster, parcels);
  std::erase_if(chunks, [](const Chunk* chunk) { return !chunk->tensor().trainable(); });
  for (ArrayId slot = 0; slot < layout.rule().slots_size(); ++slot)
    AddParcels(chunks, slot, parcels);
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
