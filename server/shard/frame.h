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
class Frame {
 public:
  // Checks everything about a request that does not depend on the shard's stamp. The arguments are
  // those of Shard::Serve, and must outlive the frame.
  static absl::StatusOr<Frame> Resolve(const Store& store, const v1::Request& request,
                                       std::span<std::byte> buffer, size_t payload_bytes,
                                       std::vector<ResolvedPiece>& pieces,
                                       const DeviceBuffer* device);

  const v1::Request& request() const { return request_; }
  std::span<const ResolvedPiece> pieces() const { return pieces_; }
  std::span<std::byte> buffer() const { return buffer_; }
  // The values are in this buffer or, if it is null, in `buffer()`.
  const DeviceBuffer* device() const { return device_; }
  size_t reply_bytes() const { return request_.has_fetch() ? HostBytes() : 0; }

  // Fails with ABORTED if a chunk is a backup where the request needs a primary, or the reverse.
  absl::Status CheckRoles() const;
  // Returns the access that Apply needs for these pieces, which must be of one batch.
  Access AccessFor(std::span<const ResolvedPiece> pieces) const;
  // Carries out the request for one piece. `blocks` and `values` are in the memory of `on`.
  void Apply(const ResolvedPiece& piece, Arithmetic& on, const Blocks& blocks,
             std::byte* values) const;

 private:
  Frame(const v1::Request& request, std::span<std::byte> buffer, const DeviceBuffer* device)
      : request_(request), buffer_(buffer), device_(device) {}
  absl::Status ResolvePieces(const Store& store, std::vector<ResolvedPiece>& pieces) const;
  size_t HostBytes() const {
    return device_ != nullptr || pieces_.empty() ? 0 : pieces_.back().end_bytes;
  }

  const v1::Request& request_;
  std::span<std::byte> buffer_;
  const DeviceBuffer* device_;
  std::span<const ResolvedPiece> pieces_;
  float factor_ = 0;  // by which a push's values are multiplied
};

}  // namespace zerod::server
