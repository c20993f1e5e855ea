#include "client/channel.h"

#include "common/gpu/await.h"
#include "common/messages.h"

namespace zerod::client {
namespace {

// No less than a piece takes in a header.
size_t HeaderBytes(const ChunkView& part) {
  return 24 + (part.whole_chunk ? 0 : 16 * part.region->extent.size() + 8);
}

}  // namespace

std::span<std::byte> Channel::Buffer(uint64_t request, bool on_device) const {
  return on_device ? route_.device_buffers()->Buffer(request) : route_.lane().Buffer(request);
}

absl::Status Channel::BeginFrame(const v1::Request& header, const ChunkView& part) {
  // An NCCL transfer needs the lane to itself, and there is one buffer for them.
  if (route_.transport() == Transport::kNccl && (part.on_device || last_was_over_nccl_)) {
    ZEROD_RETURN_IF_ERROR(Drain());
  }
  Frame& frame = FrameOf(filled_);
  while (filled_ - answered_ >= kLaneBuffers) ZEROD_RETURN_IF_ERROR(AwaitOldest());
  // A fetch's copies out of this buffer may be running. Those out of the next one queue behind
  // them.
  if (frame.copying && answered_ < sent_ && !FrameOf(filled_ + 1).copying) {
    ZEROD_RETURN_IF_ERROR(AwaitOldest());
  }
  ZEROD_RETURN_IF_ERROR(AwaitCopies(frame));
  if (part.on_device) ZEROD_RETURN_IF_ERROR(route_.Connect(/*to_daemon=*/!header.has_fetch()));
  frame.request = header;
  frame.request.set_on_device(part.on_device && route_.device_buffers() != nullptr);
  frame.payload_bytes = header_bytes_ = 0;
  last_was_over_nccl_ = frame.request.on_device() && route_.transport() == Transport::kNccl;
  is_filling_ = true;
  return absl::OkStatus();
}

absl::Status Channel::Add(const v1::Request& header, const ChunkView& part) {
  if (const Frame& open = FrameOf(filled_);
      is_filling_ &&
      (open.request.on_device() != (part.on_device && route_.device_buffers() != nullptr) ||
       AlignUp(open.payload_bytes, kPieceAlignmentBytes) + part.size_bytes >
           Buffer(filled_, open.request.on_device()).size() ||
       header_bytes_ + HeaderBytes(part) > kFrameHeaderBytes / 2)) {
    ZEROD_RETURN_IF_ERROR(EndFrame());
  }
  if (!is_filling_) ZEROD_RETURN_IF_ERROR(BeginFrame(header, part));
  Frame& frame = FrameOf(filled_);
  v1::Piece& piece = *frame.request.add_pieces();
  piece.set_tensor(part.tensor);
  piece.set_chunk(part.chunk);
  piece.set_dtype(static_cast<v1::DType>(part.dtype));
  if (!part.whole_chunk) *piece.mutable_box() = ToProto(*part.region);
  const std::span<std::byte> buffer = Buffer(filled_, frame.request.on_device());
  const size_t offset = AlignUp(frame.payload_bytes, kPieceAlignmentBytes);
  if (header.has_fetch()) {
    frame.expected.emplace_back(part, offset);
  } else if (part.on_device) {
    QueueCopies(part, buffer.data() + offset, Device::Direction::kToHost);
  } else {
    part.CopyOut(buffer.data() + offset);
  }
  frame.payload_bytes = offset + part.size_bytes;
  header_bytes_ += HeaderBytes(part);
  // A frame this full goes at once, while its values are still in the cache.
  return frame.payload_bytes > buffer.size() - kFrameBytes / 2 ? EndFrame() : absl::OkStatus();
}

absl::Status Channel::EndFrame() {
  if (!std::exchange(is_filling_, false)) return absl::OkStatus();
  Frame& frame = FrameOf(filled_++);
  ZEROD_RETURN_IF_ERROR(StartCopies(frame, Device::Direction::kToHost));
  return SendAllBut(frame.copying ? 1 : 0);
}

void Channel::QueueCopies(const ChunkView& part, std::byte* in_buffer,
                          Device::Direction direction) {
  part.ForEachStretch([&](std::byte* in_view, size_t offset, size_t bytes) {
    const Device::Copy copy = direction == Device::Direction::kToHost
                                  ? Device::Copy{in_buffer + offset, in_view, bytes}
                                  : Device::Copy{in_view, in_buffer + offset, bytes};
    // Views that merely lie side by side may be in two allocations.
    const bool same_view = std::exchange(last_copied_view_, part.view) == part.view;
    if (Device::Copy* const last = copies_.empty() ? nullptr : &copies_.back();
        same_view && last != nullptr && last->to + last->bytes == copy.to &&
        last->from + last->bytes == copy.from) {
      last->bytes += bytes;
    } else {
      copies_.push_back(copy);
    }
  });
}

absl::Status Channel::StartCopies(Frame& frame, Device::Direction direction) {
  if (copies_.empty()) return failure_;
  absl::StatusOr<Device::Event> end = frame.request.on_device()
                                          ? route_.device_buffers()->StartCopies(copies_)
                                          : route_.device()->StartCopies(direction, copies_);
  copies_.clear();
  failure_.Update(DeviceFailed(end.status()));
  if (end.ok()) frame.copying = *std::move(end);
  return failure_;
}

absl::Status Channel::AwaitCopies(Frame& frame) {
  if (const Device::Event end = std::exchange(frame.copying, nullptr); end && !IsHang(failure_)) {
    failure_.Update(DeviceFailed(gpu::Await(end)));
  }
  return failure_;
}

absl::Status Channel::SendAllBut(uint64_t frames) {
  while (filled_ - sent_ > frames) {
    Frame& frame = FrameOf(sent_);
    v1::Request& request = frame.request;
    ZEROD_RETURN_IF_ERROR(AwaitCopies(frame));
    if (request.on_device() && !request.has_fetch()) {
      failure_ = route_.DeviceCopy(frame.payload_bytes, /*to_daemon=*/true);
      ZEROD_RETURN_IF_ERROR(failure_);
    }
    if (request.has_push()) request.mutable_push()->set_sequence(sent_ + 1);
    const size_t inline_bytes =
        request.has_fetch() || request.on_device() ? 0 : frame.payload_bytes;
    ZEROD_RETURN_IF_ERROR(
        route_.Lost(route_.lane().Send(request, Buffer(sent_++, false).first(inline_bytes))));
  }
  return absl::OkStatus();
}

absl::Status Channel::FinishCopies() {
  absl::Status status = StartCopies(FrameOf(filled_), Device::Direction::kToHost);
  status.Update(SendAllBut(0));
  // From the oldest to the frame being filled.
  for (uint64_t i = 1; i <= kLaneBuffers; ++i) status.Update(AwaitCopies(FrameOf(filled_ + i)));
  return status;
}

absl::Status Channel::Flush() {
  absl::Status status = EndFrame();
  status.Update(FinishCopies());
  return status;
}

absl::Status Channel::SendBare(const v1::Request& header) {
  ZEROD_RETURN_IF_ERROR(EndFrame());
  ZEROD_RETURN_IF_ERROR(BeginFrame(header, ChunkView()));
  return Flush();
}

absl::Status Channel::Drain() {
  absl::Status status = EndFrame();
  if (status.ok()) status = SendAllBut(0);
  while (status.ok() && answered_ < sent_) status = AwaitOldest();
  status.Update(FinishCopies());
  return status;
}

void Channel::Forget() {
  is_filling_ = false;
  for (Frame& frame : frames_) {
    frame.expected.clear();
    AwaitCopies(frame).IgnoreError();  // the next call tells of it
  }
}

absl::Status Channel::AwaitOldest() {
  ZEROD_ASSIGN_OR_RETURN(const size_t inline_bytes,
                         route_.AwaitReply(reply_, Buffer(answered_, false), deadline_));
  Frame& frame = FrameOf(answered_);
  const bool on_device = frame.request.on_device();
  const uint64_t request = answered_++;
  if (frame.expected.empty()) return absl::OkStatus();
  if (inline_bytes != (on_device ? 0 : frame.payload_bytes)) {
    return Unavailable(route_.name(), " answered a fetch with the wrong number of bytes");
  }
  if (on_device) ZEROD_RETURN_IF_ERROR(route_.DeviceCopy(frame.payload_bytes, /*to_daemon=*/false));
  std::byte* const buffer = Buffer(request, on_device).data();
  for (const auto& [part, offset] : frame.expected) {
    if (part.on_device) QueueCopies(part, buffer + offset, Device::Direction::kToDevice);
    if (!on_device) sink_(part, buffer + offset);
  }
  frame.expected.clear();
  return StartCopies(frame, Device::Direction::kToDevice);
}

}  // namespace zerod::client
