#include "client/channel.h"

#include <sys/socket.h>

#include "common/messages.h"
#include "common/os/unix_socket.h"
#include "common/rpc/methods.h"

namespace zerod::client {
namespace {

// Longer than a daemon waits for memory.
constexpr absl::Duration kOpenTimeout = absl::Seconds(8);

// No less than a piece takes in a header.
size_t HeaderBytes(const Part& part) {
  return 24 + (part.whole_chunk ? 0 : 16 * part.region->extent.size() + 8);
}

}  // namespace

absl::StatusOr<Channel> Channel::Open(const v1::Endpoint& endpoint, Transport transport,
                                      const v1::Request& open, const Deadline& deadline,
                                      Sink sink) {
  Channel channel("daemon " + endpoint.address(), deadline, std::move(sink));
  ZEROD_RETURN_IF_ERROR(channel.Connect(endpoint, transport));
  channel.lane_->Send(open, {}).IgnoreError();  // the reply tells more
  ZEROD_RETURN_IF_ERROR(channel.AwaitReply({}, deadline.WithTimeout(kOpenTimeout)).status());
  ZEROD_RETURN_IF_ERROR(Annotate(channel.lane_->SetUpSlots(kOpenTimeout), channel.name_));
  return channel;
}

absl::Status Channel::Connect(const v1::Endpoint& endpoint, Transport transport) {
  if (transport != Transport::kGrpc) {
    ZEROD_ASSIGN_OR_RETURN(const Address shm, Address::Parse(endpoint.shm_address()));
    absl::StatusOr<Descriptor> socket = ConnectUnix(shm, SOCK_SEQPACKET);
    if (socket.ok()) {
      lane_ = MakeShmLane(*std::move(socket), LaneEnd::kTrainer);
      transport_ = Transport::kShm;
      return absl::OkStatus();
    }
    if (transport == Transport::kShm) {
      return Refused("the shm transport cannot reach ", name_, " at ", shm.ToString(), " (",
                     socket.status().message(),
                     "); it needs the daemon on this host, and its --socket-dir if either is in a "
                     "container");
    }
  }
  ZEROD_ASSIGN_OR_RETURN(const Address address, Address::Parse(endpoint.address()));
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<rpc::Stream> stream, rpc::Dial(address, rpc::kTransfer));
  lane_ = MakeGrpcLane(std::move(stream), LaneEnd::kTrainer);
  return absl::OkStatus();
}

absl::Status Channel::Add(const v1::Request& header, const Part& part) {
  if (AlignUp(payload_bytes_, kPieceAlignmentBytes) + part.size_bytes > kFrameBytes ||
      header_bytes_ + HeaderBytes(part) > kFrameHeaderBytes / 2) {
    ZEROD_RETURN_IF_ERROR(Flush());
  }
  if (frame_.pieces().empty()) {
    if (sent_ - answered_ == kLaneSlots) ZEROD_RETURN_IF_ERROR(AwaitOldest());
    frame_ = header;
  }
  v1::Piece& piece = *frame_.add_pieces();
  piece.set_tensor(part.tensor);
  piece.set_chunk(part.chunk);
  piece.set_dtype(static_cast<v1::DType>(part.dtype));
  if (!part.whole_chunk) *piece.mutable_box() = ToProto(*part.region);
  const size_t offset = AlignUp(payload_bytes_, kPieceAlignmentBytes);
  if (header.has_fetch()) {
    expected_[sent_ % kLaneSlots].emplace_back(part, offset);
  } else {
    part.CopyOut(lane_->Slot(sent_).data() + offset);
  }
  payload_bytes_ = offset + part.size_bytes;
  header_bytes_ += HeaderBytes(part);
  // A frame this full goes at once, while its values are still in the cache.
  return payload_bytes_ > kFrameBytes / 2 ? Flush() : absl::OkStatus();
}

absl::Status Channel::Flush() {
  if (frame_.pieces().empty()) return absl::OkStatus();
  if (frame_.has_push()) frame_.mutable_push()->set_sequence(sent_ + 1);
  const absl::Status status =
      lane_->Send(frame_, lane_->Slot(sent_).first(frame_.has_fetch() ? 0 : payload_bytes_));
  ++sent_;
  frame_.clear_pieces();
  payload_bytes_ = header_bytes_ = 0;
  return status.ok() ? status : Unavailable("lost ", name_, " (", status.message(), ")");
}

absl::Status Channel::Drain() {
  ZEROD_RETURN_IF_ERROR(Flush());
  while (answered_ < sent_) ZEROD_RETURN_IF_ERROR(AwaitOldest());
  return absl::OkStatus();
}

void Channel::Forget() {
  frame_.clear_pieces();
  payload_bytes_ = header_bytes_ = 0;
  for (auto& parts : expected_) parts.clear();
}

absl::StatusOr<size_t> Channel::AwaitReply(std::span<std::byte> slot, Deadline deadline) {
  while (true) {
    const auto received = lane_->Receive(reply_, slot, Deadline::kSlice);
    if (!received.ok()) {
      return Unavailable(answered_ == 0 && slot.empty() ? "cannot reach " : "lost ", name_, " (",
                         received.status().message(), ")");
    }
    if (received->has_value()) {
      ZEROD_RETURN_IF_ERROR(Annotate(FromProto(reply_.error()), name_));
      return **received;
    }
    ZEROD_RETURN_IF_ERROR(deadline.Continue(name_));
  }
}

absl::Status Channel::AwaitOldest() {
  const std::span<std::byte> slot = lane_->Slot(answered_);
  ZEROD_ASSIGN_OR_RETURN(const size_t size_bytes, AwaitReply(slot, deadline_));
  auto& parts = expected_[answered_++ % kLaneSlots];
  if (!parts.empty() && size_bytes != parts.back().second + parts.back().first.size_bytes) {
    return Unavailable(name_, " answered a fetch with the wrong number of bytes");
  }
  for (const auto& [part, offset] : parts) sink_(part, slot.data() + offset);
  parts.clear();
  return absl::OkStatus();
}

}  // namespace zerod::client
