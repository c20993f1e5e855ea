#include "server/shard/frame.h"

#include "common/box_math.h"
#include "common/messages.h"
#include "common/protocol.h"
#include "common/status.h"

namespace zerod::server {
namespace {

// Returns the array that a piece is for, if the request may do that to it.
absl::StatusOr<ArrayId> ArrayOf(const v1::Request& request, const TensorLayout& tensor,
                                const v1::Piece& piece) {
  const auto dtype = static_cast<DType>(piece.dtype());
  if (request.has_fetch()) return CheckAccess(tensor, request.fetch().slot(), dtype);
  if (request.has_write()) {
    ZEROD_RETURN_IF_ERROR(CheckWritable(request.write().slot()));
    return CheckAccess(tensor, request.write().slot(), dtype);
  }
  if (request.has_push()) {
    if (request.push().replaces() && piece.has_box()) return Invalid("a box cannot replace a sum");
    ZEROD_RETURN_IF_ERROR(CheckPush(tensor, dtype, piece.has_box()));
  } else if (dtype != ArrayDType(tensor, kSum)) {
    return Invalid("the forwarded sum of '", tensor.name(), "' has the wrong dtype");
  }
  return kSum;
}

// The pieces' values must fit in `limit` bytes.
absl::Status ResolvePieces(const Store& store, const v1::Request& request, size_t limit,
                           std::vector<ResolvedPiece>& pieces) {
  constexpr absl::StatusCode kOutOfRange = absl::StatusCode::kOutOfRange;
  const bool ends = request.push().in_order() && request.push().ends_micro_batch();
  if (request.has_forecast() && !request.pieces().empty()) return Invalid("a forecast has pieces");
  if (!request.has_forecast() && request.pieces().empty() != ends) {
    return Invalid(ends ? "the end of a micro-batch has pieces" : "the request has no pieces");
  }
  if (request.has_forward() && request.forward().staged_by_size() != request.pieces_size()) {
    return Invalid("a forward needs one member for each piece");
  }
  pieces.clear();
  size_t end_bytes = 0;
  for (const v1::Piece& sent : request.pieces()) {
    ZEROD_ASSIGN_OR_RETURN(const TensorLayout* tensor, store.layout().Find(sent.tensor()));
    Chunk* const chunk = store.Find(*tensor, sent.chunk());
    if (chunk == nullptr) {
      return Fail(kOutOfRange, "this daemon has no chunk ", sent.chunk(), " of '", tensor->name(),
                  "'");
    }
    const auto dtype = static_cast<DType>(sent.dtype());
    ZEROD_ASSIGN_OR_RETURN(const ArrayId array, ArrayOf(request, *tensor, sent));
    ResolvedPiece& piece = pieces.emplace_back(
        ResolvedPiece{.chunk = chunk,
                      .array = array,
                      .dtype = dtype,
                      .index = static_cast<int>(pieces.size()),
                      .offset_bytes = AlignUp(end_bytes, kPieceAlignmentBytes)});
    if (request.has_forward() && (sent.has_box() || tensor->kind() == v1::TENSOR_KIND_FROZEN)) {
      return Invalid("only the sums of whole chunks are forwarded");
    }
    int64_t elements = tensor->ChunkElements(sent.chunk());
    if (sent.has_box()) {
      piece.region = FromProto(sent.box());
      if (const Box whole = tensor->ChunkBox(sent.chunk()); !Contains(whole, *piece.region)) {
        return Fail(kOutOfRange, "a box is not within chunk ", ToString(whole), " of '",
                    tensor->name(), "'");
      }
      elements = Elements(*piece.region);
    }
    piece.end_bytes = end_bytes = piece.offset_bytes + elements * SizeBytes(dtype);
    if (end_bytes > limit) return Invalid("the pieces exceed ", limit, " bytes");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Frame> Frame::Resolve(const Store& store, const v1::Request& request,
                                     std::span<std::byte> buffer, size_t payload_bytes,
                                     std::vector<ResolvedPiece>& pieces,
                                     const DeviceBuffer* device) {
  if (request.on_device() && (device == nullptr || request.snapshot() != 0)) {
    return Invalid("the lane has no device buffers for this");
  }
  if (request.from_daemon() ? !request.has_fetch() && !request.has_forward()
                            : request.has_forward()) {
    return Refused("a daemon's lane fetches and forwards, and no other lane forwards");
  }
  Frame frame{request, buffer, request.on_device() ? device : nullptr};
  if (request.has_push()) {
    ZEROD_ASSIGN_OR_RETURN(frame.factor,
                           PushFactor(request.push().weight(), request.push().scale()));
  } else if (!request.has_fetch() && !request.has_write() && !request.has_forward() &&
             !request.has_forecast()) {
    return Invalid("the request is empty, unknown, or a second Open");
  }
  const size_t limit = (request.on_device() ? device->memory : buffer).size();
  ZEROD_RETURN_IF_ERROR(ResolvePieces(store, request, limit, pieces));
  frame.pieces = pieces;
  if (const size_t due = request.has_fetch() ? 0 : frame.HostBytes(); payload_bytes != due) {
    return Invalid("the payload has ", payload_bytes, " bytes, but should have ", due);
  }
  if (request.snapshot() != 0 && !request.has_fetch()) {
    return Refused("a snapshot can only be fetched");
  }
  return frame;
}

absl::Status Frame::CheckRoles() const {
  if (request.has_write() || request.snapshot() >= kFirstRescueSnapshot) return absl::OkStatus();
  for (const ResolvedPiece& piece : pieces) {
    const Chunk& chunk = *piece.chunk;
    if (chunk.is_primary() != request.has_forward()) continue;
    return Fail(absl::StatusCode::kAborted, "this daemon is ", chunk.is_primary() ? "" : "not ",
                "the primary of chunk ", chunk.index(), " of '", chunk.tensor().name(), "'");
  }
  return absl::OkStatus();
}

Access Frame::AccessFor(std::span<const ResolvedPiece> of_batch) const {
  Access access{.batch = of_batch.front().chunk->batch()};
  for (const ResolvedPiece& piece : of_batch) {
    access |= request.has_fetch() ? piece.chunk->AccessToRead(piece.array)
                                  : piece.chunk->AccessToWrite(piece.array);
  }
  return access;
}

void Frame::Apply(const ResolvedPiece& piece, Arithmetic& on, const Blocks& blocks,
                  std::byte* values) const {
  Chunk& chunk = *piece.chunk;
  const uint64_t attempt = request.stamp().attempt();
  if (request.has_fetch() && piece.array == kSum && !chunk.Squares(attempt)) {
    on.Zero(values, piece.end_bytes - piece.offset_bytes);
  } else if (request.has_fetch()) {
    if (piece.array == kSum) chunk.WidenSum(blocks);
    chunk.Read(on, blocks, piece.array, piece.region, values);
  } else if (request.has_write()) {
    chunk.Write(blocks, piece.array, piece.region, values);
  } else if (request.has_forward()) {
    chunk.TakeSum(on, blocks, attempt, request.forward().staged_by(piece.index), values);
  } else if (chunk.tensor().trainable()) {
    chunk.AddGradient(on, blocks, attempt, piece.region, piece.dtype, values, factor,
                      request.push().replaces());
  } else {
    chunk.StageBuffer(on, blocks, attempt, request.member_id(), values);
  }
}

}  // namespace zerod::server
