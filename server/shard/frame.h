// A request to a shard, checked against the shard's chunks.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/shard/store.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::server {

// One piece of a request, with the chunk that it names and the place of its values in the buffer.
struct ResolvedPiece {
  Chunk* chunk = nullptr;
  Region region;
  ArrayId array = kSum;
  DType dtype = DType::kFloat32;
  int index = 0;  // among the request's pieces
  size_t offset_bytes = 0;
  size_t end_bytes = 0;
};

// A lane's buffer on one of the daemon's GPUs, and an idle stream there.
struct DeviceBuffer {
  std::span<std::byte> memory;
  Card* card = nullptr;
  gpu::Stream* stream = nullptr;
};

// A frame says what a request does to each chunk. The Gate decides when, and the Executor where.
struct Frame {
  // Checks everything about a request that does not depend on the shard's stamp. The arguments are
  // those of Shard::Serve, and must outlive the frame.
  static absl::StatusOr<Frame> Resolve(const Store& store, const v1::Request& request,
                                       std::span<std::byte> buffer, size_t payload_bytes,
                                       std::vector<ResolvedPiece>& pieces,
                                       const DeviceBuffer* device);

  // Returns how many bytes of `buffer` hold values.
  size_t HostBytes() const {
    return device != nullptr || pieces.empty() ? 0 : pieces.back().end_bytes;
  }
  size_t reply_bytes() const { return request.has_fetch() ? HostBytes() : 0; }

  // Fails with ABORTED if a chunk is a backup where the request needs a primary, or the reverse.
  absl::Status CheckRoles() const;
  // Returns the access that Apply needs for some of the pieces, all of one batch.
  Access AccessFor(std::span<const ResolvedPiece> of_batch) const;
  // Carries out the request for one piece. `blocks` and `values` are in the memory of `on`.
  void Apply(const ResolvedPiece& piece, Arithmetic& on, const Blocks& blocks,
             std::byte* values) const;

  const v1::Request& request;
  std::span<std::byte> buffer;
  const DeviceBuffer* device;  // The values are here or, if this is null, in `buffer`.
  std::span<const ResolvedPiece> pieces = {};
  float factor = 0;  // by which a push's values are multiplied
};

}  // namespace zerod::server
