#include "client/channel.h"

#include "common/gpu/await.h"
#include "common/messages.h"

namespace zerod::client {
namespace {

// No less than a piece takes in a header.
size_t HeaderBytes(const Part& part) {
  return 24 + (part.whole_chunk ? 0 : 16 * part.region->extent.size() + 8);
}

}  // namespace

std::span<std::byte> Channel::Slot(uint64_t request, bool on_device) const {
  return on_device ? route_.device_slots()->Slot(request) : route_.lane().Slot(request);
}

absl::Status Channel::BeginFrame(const v1::Request& header, const Part& part) {
  // An NCCL transfer needs the lane to itself, and there is one slot for them.
  const bool alone =
      route_.transport() == Transport::kNccl && (part.on_device || frame_.on_device());
  while (sent_ - answered_ >= (alone ? 1 : kLaneSlots)) ZEROD_RETURN_IF_ERROR(AwaitOldest());
  if (part.on_device) ZEROD_RETURN_IF_ERROR(route_.Connect(/*to_daemon=*/!header.has_fetch()));
  frame_ = header;
  frame_.set_on_device(part.on_device && route_.device_slots() != nullptr);
  expected_[sent_ % kLaneSlots].on_device = frame_.on_device();
  return absl::OkStatus();
}

absl::Status Channel::Add(const v1::Request& header, const Part& part) {
  if (!frame_.pieces().empty() &&
      (frame_.on_device() != (part.on_device && route_.device_slots() != nullptr) ||
       AlignUp(payload_bytes_, kPieceAlignmentBytes) + part.size_bytes >
           Slot(sent_, frame_.on_device()).size() ||
       header_bytes_ + HeaderBytes(part) > kFrameHeaderBytes / 2)) {
    ZEROD_RETURN_IF_ERROR(Flush());
  }
  if (frame_.pieces().empty()) ZEROD_RETURN_IF_ERROR(BeginFrame(header, part));
  v1::Piece& piece = *frame_.add_pieces();
  piece.set_tensor(part.tensor);
  piece.set_chunk(part.chunk);
  piece.set_dtype(static_cast<v1::DType>(part.dtype));
  if (!part.whole_chunk) *piece.mutable_box() = ToProto(*part.region);
  const std::span<std::byte> slot = Slot(sent_, frame_.on_device());
  const size_t offset = AlignUp(payload_bytes_, kPieceAlignmentBytes);
  if (header.has_fetch()) {
    expected_[sent_ % kLaneSlots].parts.emplace_back(part, offset);
  } else if (part.on_device) {
    QueueCopies(part, slot.data() + offset, Device::Direction::kToHost);
  } else {
    part.CopyOut(slot.data() + offset);
  }
  payload_bytes_ = offset + part.size_bytes;
  header_bytes_ += HeaderBytes(part);
  // A frame this full goes at once, while its values are still in the cache.
  return payload_bytes_ > slot.size() - kFrameBytes / 2 ? Flush() : absl::OkStatus();
}

void Channel::QueueCopies(const Part& part, std::byte* in_slot, Device::Direction direction) {
  part.ForEachStretch([&](std::byte* in_view, size_t offset, size_t bytes) {
    const Device::Copy copy = direction == Device::Direction::kToHost
                                  ? Device::Copy{in_slot + offset, in_view, bytes}
                                  : Device::Copy{in_view, in_slot + offset, bytes};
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

absl::Status Channel::CopyOnDevice(Device::Direction direction, bool slot_on_device) {
  if (copies_.empty()) return absl::OkStatus();
  absl::Status status;
  if (slot_on_device) {
    status = route_.device_slots()->Copy(copies_);
  } else {
    const absl::StatusOr<Device::Event> end = route_.device()->StartCopies(direction, copies_);
    status = end.ok() ? gpu::Await(*end) : end.status();
  }
  copies_.clear();
  return DeviceFailed(status);
}

absl::Status Channel::Flush() {
  if (frame_.pieces().empty()) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(Settle());
  if (frame_.on_device() && !frame_.has_fetch()) {
    ZEROD_RETURN_IF_ERROR(route_.Move(payload_bytes_, /*to_daemon=*/true));
  }
  return SendFrame();
}

absl::Status Channel::SendBare(const v1::Request& header) {
  ZEROD_RETURN_IF_ERROR(Flush());
  ZEROD_RETURN_IF_ERROR(BeginFrame(header, Part()));
  return SendFrame();
}

absl::Status Channel::SendFrame() {
  if (frame_.has_push()) frame_.mutable_push()->set_sequence(sent_ + 1);
  const size_t inline_bytes = frame_.has_fetch() || frame_.on_device() ? 0 : payload_bytes_;
  const absl::Status status = route_.lane().Send(frame_, Slot(sent_, false).first(inline_bytes));
  ++sent_;
  frame_.clear_pieces();
  payload_bytes_ = header_bytes_ = 0;
  return route_.Lost(status);
}

absl::Status Channel::Drain() {
  ZEROD_RETURN_IF_ERROR(Flush());
  while (answered_ < sent_) ZEROD_RETURN_IF_ERROR(AwaitOldest());
  return absl::OkStatus();
}

void Channel::Forget() {
  frame_.clear_pieces();
  payload_bytes_ = header_bytes_ = 0;
  for (Expected& expected : expected_) expected.parts.clear();
}

absl::Status Channel::AwaitOldest() {
  ZEROD_ASSIGN_OR_RETURN(const size_t inline_bytes,
                         route_.AwaitReply(reply_, Slot(answered_, false), deadline_));
  auto& [on_device, parts] = expected_[answered_ % kLaneSlots];
  const std::span<std::byte> slot = Slot(answered_++, on_device);
  if (parts.empty()) return absl::OkStatus();
  const size_t bytes = parts.back().second + parts.back().first.size_bytes;
  if (inline_bytes != (on_device ? 0 : bytes)) {
    return Unavailable(route_.name(), " answered a fetch with the wrong number of bytes");
  }
  if (on_device) ZEROD_RETURN_IF_ERROR(route_.Move(bytes, /*to_daemon=*/false));
  for (const auto& [part, offset] : parts) {
    if (part.on_device) QueueCopies(part, slot.data() + offset, Device::Direction::kToDevice);
    if (!on_device) sink_(part, slot.data() + offset);
  }
  parts.clear();
  return CopyOnDevice(Device::Direction::kToDevice, on_device);
}

}  // namespace zerod::client
