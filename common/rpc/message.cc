#include "common/rpc/message.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <array>
#include <vector>

#include "common/protocol.h"
#include "common/status.h"

namespace zerod::rpc {
namespace {

// Fields 1 and 2 of RequestFrame and ReplyFrame, both length-delimited.
constexpr uint32_t kHeaderTag = 1 << 3 | 2;
constexpr uint32_t kPayloadTag = 2 << 3 | 2;

}  // namespace

Message::Message() : buffer_(std::make_unique<grpc::ByteBuffer>()) {}
Message::Message(Message&&) noexcept = default;
Message& Message::operator=(Message&&) noexcept = default;
Message::~Message() = default;

Message::Message(const google::protobuf::MessageLite& message) {
  const grpc::Slice slice(message.SerializeAsString());
  buffer_ = std::make_unique<grpc::ByteBuffer>(&slice, 1);
}

Message Message::Frame(const google::protobuf::MessageLite& header,
                       std::span<const std::byte> payload, std::shared_ptr<const void> owner) {
  std::string prefix;
  {
    google::protobuf::io::StringOutputStream sink(&prefix);
    google::protobuf::io::CodedOutputStream out(&sink);
    out.WriteTag(kHeaderTag);
    out.WriteVarint32(header.ByteSizeLong());
    header.SerializeWithCachedSizes(&out);
    out.WriteTag(kPayloadTag);
    out.WriteVarint32(payload.size());
  }
  using Owner = std::shared_ptr<const void>;
  std::array<grpc::Slice, 2> slices{grpc::Slice(prefix)};
  if (!payload.empty()) {
    slices[1] = grpc::Slice(
        const_cast<std::byte*>(payload.data()), payload.size(),
        [](void* held) { delete static_cast<Owner*>(held); }, new Owner(std::move(owner)));
  }
  Message message;
  grpc::ByteBuffer(slices.data(), payload.empty() ? 1 : 2).Swap(message.buffer_.get());
  return message;
}

Message Message::ShallowCopy() const {
  Message shared;
  shared.buffer() = buffer();
  return shared;
}

Message Message::MergedWith(const Message& other) const {
  std::vector<grpc::Slice> all;
  for (const Message* part : {this, &other}) {
    std::vector<grpc::Slice> slices;
    if (part->buffer().Dump(&slices).ok()) all.insert(all.end(), slices.begin(), slices.end());
  }
  Message merged;
  grpc::ByteBuffer(all.data(), all.size()).Swap(merged.buffer_.get());
  return merged;
}

absl::Status Message::Parse(google::protobuf::MessageLite& message) const {
  grpc::ProtoBufferReader reader(buffer_.get());
  if (reader.status().ok() && message.ParseFromZeroCopyStream(&reader)) return absl::OkStatus();
  return Invalid("the message is not a valid ", message.GetTypeName());
}

absl::StatusOr<size_t> Message::ParseFrame(google::protobuf::MessageLite& header,
                                           std::span<std::byte> room) const {
  const auto malformed = [] { return Invalid("the message is not a valid frame"); };
  grpc::ProtoBufferReader reader(buffer_.get());
  if (!reader.status().ok()) return malformed();
  google::protobuf::io::CodedInputStream in(&reader);
  std::string header_bytes;
  size_t payload_bytes = 0;
  while (static_cast<size_t>(in.CurrentPosition()) < size_bytes()) {
    const uint32_t tag = in.ReadTag();
    uint32_t size = 0;
    if ((tag != kHeaderTag && tag != kPayloadTag) || !in.ReadVarint32(&size)) return malformed();
    const size_t limit = tag == kHeaderTag ? kFrameHeaderBytes : room.size();
    if (size > limit) {
      return Invalid("a frame's ", tag == kHeaderTag ? "header" : "payload", " has ", size,
                     " bytes; the limit is ", limit);
    }
    if (tag == kHeaderTag) {
      if (!in.ReadString(&header_bytes, static_cast<int>(size))) return malformed();
    } else {
      if (size > 0 && !in.ReadRaw(room.data(), static_cast<int>(size))) return malformed();
      payload_bytes = size;
    }
  }
  if (!header.ParseFromString(header_bytes)) return malformed();
  return payload_bytes;
}

size_t Message::size_bytes() const { return buffer_->Length(); }

}  // namespace zerod::rpc
