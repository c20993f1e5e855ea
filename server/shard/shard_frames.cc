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
    ZEROD_ASSIGN_OR_RETURN(const TensorLayout* tensor, layout_.Find(piece.tensor()));
    const int64_t number = tensor->first_chunk() + piece.chunk();
    const auto found = std::lower_bound(numbers_.begin(), numbers_.end(), number);
    if (piece.chunk() >= tensor->chunks() || found == numbers_.end() || *found != number) {
      return Fail(kOutOfRange, "this daemon has no chunk ", piece.chunk(), " of '", tensor->name(),
                  "'");
    }
    const auto dtype = static_cast<DType>(piece.dtype());
    ZEROD_RETURN_IF_ERROR(request.has_push() ? CheckPush(*tensor, dtype, piece.has_box())
                                             : CheckAccess(*tensor, array, dtype));
    Part& part = parts.emplace_back(Part{.chunk = static_cast<size_t>(found - numbers_.begin()),
                                         .dtype = dtype,
                                         .offset_bytes = AlignUp(end_bytes, kPieceAlignmentBytes)});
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
    ZEROD_ASSIGN_OR_RETURN(array, FindArray(layout_, request.has_fetch() ? request.fetch().slot()
                                                                         : request.write().slot()));
  } else {
    return Invalid("the request is empty, unknown, or a second Open");
  }
  ZEROD_ASSIGN_OR_RETURN(const size_t piece_bytes, Resolve(request, array, scratch));
  if (const size_t expected = request.has_fetch() ? 0 : piece_bytes; payload_bytes != expected) {
    return Invalid("the payload has ", payload_bytes, " bytes, but should have ", expected);
  }

  size_t last_chunk = 0;
  for (const Part& part : scratch) last_chunk = std::max(last_chunk, part.chunk);
  const size_t last_task =
      std::upper_bound(task_ends_.begin(), task_ends_.end(), last_chunk) - task_ends_.begin();
  ZEROD_ASSIGN_OR_RETURN(const Gate::Pass pass, gate_->Enter(request, last_task));

  const uint64_t attempt = request.stamp().attempt();
  for (const Part& part : scratch) {
    Chunk& chunk = chunks_[part.chunk];
    std::byte* const values = slot.data() + part.offset_bytes;
    if (request.has_fetch()) {
      chunk.Read(array, part.region, values);
    } else if (request.has_write()) {
      if (has_weights_) undo_.Save(chunk, array);
      chunk.Write(array, part.region, values);
    } else if (layout_.tensors()[chunk.tensor_id()].trainable()) {
      chunk.AddGradient(attempt, part.region, part.dtype, values, factor);
    } else {
      chunk.StageBuffer(attempt, request.member_id(), values);
    }
  }
  return request.has_fetch() ? piece_bytes : 0;
}

}  // namespace zerod::server
