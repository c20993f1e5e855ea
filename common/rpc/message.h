// The bytes of one gRPC message.
#pragma once

#include <google/protobuf/message_lite.h>

#include <cstddef>
#include <memory>
#include <span>

#include "absl/status/statusor.h"

namespace grpc {
class ByteBuffer;
}

namespace zerod::rpc {

class Message {
 public:
  explicit Message(const google::protobuf::MessageLite& message);

  // Builds a frame of shard.proto. `payload` is not copied; `owner` keeps it alive for gRPC.
  static Message Frame(const google::protobuf::MessageLite& header,
                       std::span<const std::byte> payload, std::shared_ptr<const void> owner);

  Message();
  Message(Message&&) noexcept;
  Message& operator=(Message&&) noexcept;
  ~Message();

  // Returns another message with the same bytes, which are not copied.
  Message ShallowCopy() const;
  // Joins both messages' bytes without copying. The result parses as this one merged with `other`.
  Message MergedWith(const Message& other) const;

  absl::Status Parse(google::protobuf::MessageLite& message) const;

  // Copies a frame's payload into `room` and returns its size.
  absl::StatusOr<size_t> ParseFrame(google::protobuf::MessageLite& header,
                                    std::span<std::byte> room) const;

  size_t size_bytes() const;
  grpc::ByteBuffer& buffer() const { return *buffer_; }

 private:
  std::unique_ptr<grpc::ByteBuffer> buffer_;
};

}  // namespace zerod::rpc
