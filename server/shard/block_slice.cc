#include "server/shard/block_slice.h"

#include "common/protocol.h"
#include "common/status.h"

namespace zerod::server {

size_t BlockSlice::SizeBytes(size_t alignment_bytes) const {
  size_t bytes = 0;
  for (const Chunk* chunk : chunks)
    bytes = AlignUp(bytes, alignment_bytes) + chunk->SizeBytes(array);
  return bytes;
}

void AddSlices(std::span<Chunk* const> chunks, ArrayId array, std::vector<BlockSlice>& slices) {
  constexpr size_t kMostChunks = kFrameHeaderBytes / 64;
  size_t bytes = 0;
  for (Chunk* chunk : chunks) {
    const size_t more_bytes = AlignUp(chunk->SizeBytes(array), kPieceAlignmentBytes);
    const BlockSlice* const last = slices.empty() ? nullptr : &slices.back();
    if (last == nullptr || last->array != array || last->chunks.back()->batch() != chunk->batch() ||
        (array >= kFirstSlot && &last->chunks.back()->tensor().rule() != &chunk->tensor().rule()) ||
        last->chunks.size() == kMostChunks || bytes + more_bytes > kFrameBytes) {
      slices.push_back({array});
      bytes = 0;
    }
    slices.back().chunks.push_back(chunk);
    bytes += more_bytes;
  }
}

std::vector<BlockSlice> SliceState(std::vector<Chunk*> chunks) {
  std::vector<BlockSlice> slices;
  for (ArrayId array = kMaster; !chunks.empty(); ++array) {
    AddSlices(chunks, array, slices);
    std::erase_if(chunks, [&](Chunk* each) { return EndOfArrays(each->tensor()) == array + 1; });
  }
  return slices;
}

absl::Status BlockSlice::Pack(const Store& store, size_t alignment_bytes, std::byte* out) const {
  Access access{.batch = chunks.front()->batch()};
  for (const Chunk* chunk : chunks) access |= chunk->AccessToRead(array);
  ZEROD_ASSIGN_OR_RETURN(const Tier::Loan loan, store.tier().Acquire(access));
  for (Chunk* chunk : chunks) {
    chunk->CopyTo(loan.blocks, array, out);
    out += AlignUp(chunk->SizeBytes(array), alignment_bytes);
  }
  return absl::OkStatus();
}

absl::Status BlockSlice::Unpack(Store& store, size_t alignment_bytes,
                                const std::byte* values) const {
  Access access{.batch = chunks.front()->batch()};
  for (const Chunk* chunk : chunks) access |= chunk->AccessToWrite(array);
  ZEROD_ASSIGN_OR_RETURN(const Tier::Loan loan, store.tier().Acquire(access));
  for (Chunk* chunk : chunks) {
    chunk->Write(loan.blocks, array, std::nullopt, values);
    values += AlignUp(chunk->SizeBytes(array), alignment_bytes);
  }
  return absl::OkStatus();
}

}  // namespace zerod::server
