#include "server/shard/daemon_lane.h"

#include <algorithm>

#include "common/messages.h"

namespace zerod::server {
namespace {

absl::StatusOr<size_t> AwaitReply(Lane& lane, std::span<std::byte> buffer, Deadline deadline) {
  v1::Reply reply;
  ZEROD_ASSIGN_OR_RETURN(const size_t bytes, lane.Receive(reply, buffer, deadline));
  ZEROD_RETURN_IF_ERROR(FromProto(reply.error()));
  return bytes;
}

void AddPiece(v1::Request& request, const Chunk& chunk, ArrayId array) {
  v1::Piece& piece = *request.add_pieces();
  piece.set_tensor(chunk.tensor_id());
  piece.set_chunk(chunk.index());
  piece.set_dtype(static_cast<v1::DType>(ArrayDType(chunk.tensor(), array)));
}

}  // namespace

absl::StatusOr<DaemonLane> DaemonLane::Open(const Dialer& dialer, const v1::Endpoint& daemon,
                                            const v1::Stamp& stamp, bool from_daemon,
                                            absl::Duration timeout) {
  DaemonLane opened;
  opened.from_daemon_ = from_daemon;
  ZEROD_ASSIGN_OR_RETURN(opened.buffers_,
                         dialer.budget.Reserve(kGrpcLaneFootprintBytes, kReservePatience));
  ZEROD_ASSIGN_OR_RETURN(opened.lane_, dialer.dial(daemon));
  v1::Request open;
  *open.mutable_stamp() = stamp;
  open.set_from_daemon(from_daemon);
  open.mutable_open()->set_daemon_id(daemon.daemon_id());
  opened.lane_->Send(open, {}).IgnoreError();  // The reply has the better error.
  ZEROD_RETURN_IF_ERROR(AwaitReply(*opened.lane_, {}, Deadline(timeout, dialer.check)).status());
  ZEROD_RETURN_IF_ERROR(opened.lane_->SetUpBuffers(kFrameBytes, timeout));
  return opened;
}

absl::Status DaemonLane::Exchange(const v1::Stamp& stamp, size_t requests, Prepare prepare,
                                  Take take, const Deadline& deadline) {
  const uint64_t first = answered_;
  for (size_t sent = 0, answered = 0; answered < requests; ++answered) {
    ZEROD_RETURN_IF_ERROR(deadline.Check());
    for (; sent < std::min(requests, answered + kLaneBuffers); ++sent) {
      v1::Request request;
      *request.mutable_stamp() = stamp;
      request.set_from_daemon(from_daemon_);
      const std::span<std::byte> buffer = lane_->Buffer(first + sent);
      ZEROD_ASSIGN_OR_RETURN(const size_t bytes, prepare(sent, request, buffer));
      ZEROD_RETURN_IF_ERROR(lane_->Send(request, buffer.first(bytes)));
    }
    const std::span<std::byte> buffer = lane_->Buffer(answered_++);
    ZEROD_ASSIGN_OR_RETURN(const size_t bytes, AwaitReply(*lane_, buffer, deadline));
    ZEROD_RETURN_IF_ERROR(take(answered, buffer.first(bytes)));
  }
  return absl::OkStatus();
}

absl::Status DaemonLane::Fetch(const v1::Stamp& stamp, const std::vector<Chunk*>& chunks,
                               Store& store, const Deadline& deadline) {
  const std::vector<BlockSlice> slices = SliceState(chunks);
  const auto prepare = [&](size_t index, v1::Request& request, std::span<std::byte>) {
    const ArrayId array = slices[index].array;
    request.mutable_fetch()->set_slot(SlotName(slices[index].chunks.front()->tensor(), array));
    for (const Chunk* chunk : slices[index].chunks) AddPiece(request, *chunk, array);
    return absl::StatusOr<size_t>(0);
  };
  const auto take = [&](size_t index, std::span<const std::byte> values) {
    if (values.size() != slices[index].SizeBytes(kPieceAlignmentBytes)) {
      return Unavailable("it answered with the wrong number of bytes");
    }
    return slices[index].Unpack(store, kPieceAlignmentBytes, values.data());
  };
  return Exchange(stamp, slices.size(), prepare, take, deadline);
}

absl::Status DaemonLane::Forward(const v1::Stamp& stamp, std::span<Chunk* const> chunks,
                                 const Store& store, const Deadline& deadline) {
  std::vector<BlockSlice> slices;
  AddSlices(chunks, kSum, slices);
  const auto prepare = [&](size_t index, v1::Request& request,
                           std::span<std::byte> buffer) -> absl::StatusOr<size_t> {
    for (Chunk* chunk : slices[index].chunks) {
      AddPiece(request, *chunk, kSum);
      request.mutable_forward()->add_staged_by(chunk->staged_by());
    }
    ZEROD_RETURN_IF_ERROR(slices[index].Pack(store, kPieceAlignmentBytes, buffer.data()));
    return slices[index].SizeBytes(kPieceAlignmentBytes);
  };
  const auto take = [](size_t, std::span<const std::byte>) { return absl::OkStatus(); };
  return Exchange(stamp, slices.size(), prepare, take, deadline);
}

}  // namespace zerod::server
