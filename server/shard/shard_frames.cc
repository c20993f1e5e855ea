// Checking and serving the frames that trainers send to a shard.
#include <algorithm>

#include "common/box_math.h"
#include "common/messages.h"
#include "common/protocol.h"
#include "common/status.h"
#include "server/shard/shard.h"

namespace zerod::server {
namespace {

constexpr absl::StatusCode kOutOfRange = absl::StatusCode::kOutOfRange;

}  // namespace

absl::StatusOr<size_t> Shard::Resolve(const v1::Request& request, ArrayId array,
                                      std::vector<Part>& parts) const {
  if (request.pieces().empty()) return Invalid("the request has no pieces");
  parts.clear();
  size_t end_bytes = 0;
  for (const v1::Piece& piece : request.pieces()) {
    ZEROD_ASSIGN_OR_RETURN(const TensorLayout* tensor, store_->layout().Find(piece.tensor()));
    Chunk* const chunk = store_->Find(*tensor, piece.chunk());
    if (chunk == nullptr) {
      return Fail(kOutOfRange, "this daemon has no chunk ", piece.chunk(), " of '", tensor->name(),
                  "'");
    }
    const auto dtype = static_cast<DType>(piece.dtype());
    ZEROD_RETURN_IF_ERROR(request.has_push() ? CheckPush(*tensor, dtype, piece.has_box())
                                             : CheckAccess(*tensor, array, dtype));
    Part& part = parts.emplace_back(Part{
        .chunk = chunk, .dtype = dtype, .offset_bytes = AlignUp(end_bytes, kPieceAlignmentBytes)});
    int64_t elements = tensor->ChunkElements(piece.chunk());
    if (piece.has_box()) {
      part.region = FromProto(piece.box());
      if (const Box whole = tensor->ChunkBox(piece.chunk()); !Contains(whole, *part.region)) {
        return Fail(kOutOfRange, "a box is not within chunk ", ToString(whole), " of '",
                    tensor->name(), "'");
      }
      elements = Elements(*part.region);
    }
    end_bytes = part.offset_bytes + elements * SizeBytes(part.dtype);
    if (end_bytes > kFrameBytes) return Invalid("the pieces exceed ", kFrameBytes, " bytes");
  }
  return end_bytes;
}

absl::StatusOr<size_t> Shard::Serve(const v1::Request& request, std::span<std::byte> slot,
                                    size_t payload_bytes, std::vector<Part>& scratch) {
  ArrayId array = kWeights;
  float factor = 0;
  if (request.has_push()) {
    ZEROD_ASSIGN_OR_RETURN(factor, PushFactor(request.push().weight(), request.push().scale()));
  } else if (request.has_fetch() || request.has_write()) {
    ZEROD_ASSIGN_OR_RETURN(
        array, FindArray(store_->layout(),
                         request.has_fetch() ? request.fetch().slot() : request.write().slot()));
  } else {
    return Invalid("the request is empty, unknown, or a second Open");
  }
  ZEROD_ASSIGN_OR_RETURN(const size_t piece_bytes, Resolve(request, array, scratch));
  if (const size_t expected = request.has_fetch() ? 0 : piece_bytes; payload_bytes != expected) {
    return Invalid("the payload has ", payload_bytes, " bytes, but should have ", expected);
  }

  if (request.snapshot() != 0) {
    if (!request.has_fetch()) return Refused("a snapshot can only be fetched");
    for (const Part& part : scratch) {
      ZEROD_RETURN_IF_ERROR(snapshots_.Read(request.snapshot(), *part.chunk, array, part.region,
                                            slot.data() + part.offset_bytes));
    }
    return piece_bytes;
  }

  size_t last_batch = 0;
  for (const Part& part : scratch) last_batch = std::max(last_batch, part.chunk->batch());
  ZEROD_ASSIGN_OR_RETURN(const Gate::Pass pass, gate_.Enter(request, last_batch));
  for (auto first = scratch.begin(); first != scratch.end();) {
    const auto end = std::find_if(first, scratch.end(), [&](const Part& part) {
      return part.chunk->batch() != first->chunk->batch();
    });
    ZEROD_RETURN_IF_ERROR(ServeBatch(request, array, factor, {first, end}, slot.data()));
    first = end;
  }
  return request.has_fetch() ? piece_bytes : 0;
}

absl::Status Shard::ServeBatch(const v1::Request& request, ArrayId array, float factor,
                               std::span<const Part> parts, std::byte* slot) {
  Access access{.batch = parts.front().chunk->batch()};
  for (const Part& part : parts) {
    access.read |= request.has_push()    ? Only(kSumPlane)
                   : request.has_fetch() ? part.chunk->PlanesToRead(array)
                                         : part.chunk->PlanesToWrite(array);
  }
  if (!request.has_fetch()) access.written = access.read;
  if (request.has_write()) ZEROD_RETURN_IF_ERROR(snapshots_.Preserve(access.batch, access.written));
  ZEROD_ASSIGN_OR_RETURN(const Tier::Hold hold, store_->tier().Acquire(access));

  const uint64_t attempt = request.stamp().attempt();
  for (const Part& part : parts) {
    Chunk& chunk = *part.chunk;
    std::byte* const values = slot + part.offset_bytes;
    if (request.has_fetch()) {
      chunk.Read(hold.blocks[PlaneOf(chunk.tensor(), array)], array, part.region, values);
    } else if (request.has_write()) {
      if (has_weights_) undo_.Save(chunk, hold.blocks, array);
      chunk.Write(hold.blocks, array, part.region, values);
    } else if (chunk.tensor().trainable()) {
      chunk.AddGradient(hold.blocks, attempt, part.region, part.dtype, values, factor);
    } else {
      chunk.StageBuffer(hold.blocks, attempt, request.member_id(), values);
    }
  }
  return absl::OkStatus();
}

}  // namespace zerod::server
