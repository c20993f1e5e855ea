// A lane carries frames between a daemon and a trainer, or another daemon that acts as the
// trainer's end. The transports differ only here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/deadline.h"
#include "common/os/descriptor.h"
#include "common/os/mapping.h"
#include "common/protocol.h"
#include "common/rpc/stream.h"

namespace zerod {

// After Open, request n and its reply both use Buffer(n). The buffer is the trainer's until it
// sends the request, and again once it has the reply. Its memory belongs to this lane and no other.
//
// One thread uses a lane; only Close may come from another.
class Lane {
 public:
  virtual ~Lane() = default;

  // Both ends call this once, straight after the reply to Open, which gives the size.
  virtual absl::Status SetUpBuffers(size_t buffer_bytes, absl::Duration timeout) = 0;

  // Both spans are empty before SetUpBuffers.
  std::span<std::byte> buffers() const {
    return buffers_ ? buffers_->bytes() : std::span<std::byte>();
  }
  std::span<std::byte> Buffer(uint64_t request) const {
    const size_t buffer_bytes = buffers().size() / kLaneBuffers;
    return buffers().subspan(request % kLaneBuffers * buffer_bytes, buffer_bytes);
  }

  // The buffers stay mapped for as long as the result lives.
  std::shared_ptr<const void> ExportBuffers() const { return buffers_; }

  // `payload` must be empty or start a buffer. This never blocks.
  virtual absl::Status Send(const google::protobuf::MessageLite& header,
                            std::span<const std::byte> payload) = 0;

  // Returns the size of the payload, which is now in `buffer`, or nothing if the time ran out.
  virtual absl::StatusOr<std::optional<size_t>> Receive(google::protobuf::MessageLite& header,
                                                        std::span<std::byte> buffer,
                                                        absl::Duration timeout) = 0;

  absl::StatusOr<size_t> Receive(google::protobuf::MessageLite& header, std::span<std::byte> buffer,
                                 Deadline& deadline) {
    while (true) {
      ZEROD_ASSIGN_OR_RETURN(const std::optional<size_t> size,
                             Receive(header, buffer, Deadline::kSlice));
      if (size) return *size;
      ZEROD_RETURN_IF_ERROR(deadline.Continue());
    }
  }

  // Makes Receive fail, now and later.
  virtual void Close() = 0;

 protected:
  std::shared_ptr<const Mapping> buffers_;
};

enum class LaneEnd { kTrainer, kDaemon };

// Headers travel as packets on `socket`; the buffers are memory that the daemon shares.
std::unique_ptr<Lane> MakeShmLane(Descriptor socket, LaneEnd end);

// Headers and payloads travel on a Shard.Transfer stream, which must not be started yet.
std::unique_ptr<Lane> MakeGrpcLane(std::unique_ptr<rpc::Stream> stream, LaneEnd end);
// Returns the trainer's end of a new gRPC lane, on which nothing has been sent yet.
absl::StatusOr<std::unique_ptr<Lane>> DialGrpcLane(const std::string& address,
                                                   const Credentials& credentials);

}  // namespace zerod
