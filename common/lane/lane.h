// A lane carries frames between a daemon and a trainer, or another daemon in a trainer's part. The
// transports differ only here.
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

// After Open, request n and its reply both use Slot(n). The slot is the trainer's until it sends
// the request, and again once it has the reply. Its memory belongs to this lane and no other.
//
// One thread uses a lane; only Close may come from another.
class Lane {
 public:
  virtual ~Lane() = default;

  // Both ends call this once, straight after the reply to Open, which gives the size.
  virtual absl::Status SetUpSlots(size_t slot_bytes, absl::Duration timeout) = 0;

  // Both are empty before SetUpSlots.
  std::span<std::byte> slots() const { return slots_ ? slots_->bytes() : std::span<std::byte>(); }
  std::span<std::byte> Slot(uint64_t request) const {
    const size_t slot_bytes = slots().size() / kLaneSlots;
    return slots().subspan(request % kLaneSlots * slot_bytes, slot_bytes);
  }

  // Keeps them mapped.
  std::shared_ptr<const void> ShareSlots() const { return slots_; }

  // `payload` is empty or starts a slot. Never blocks.
  virtual absl::Status Send(const google::protobuf::MessageLite& header,
                            std::span<const std::byte> payload) = 0;

  // The size of the payload, which is now in `slot`; or nothing if the time ran out.
  virtual absl::StatusOr<std::optional<size_t>> Receive(google::protobuf::MessageLite& header,
                                                        std::span<std::byte> slot,
                                                        absl::Duration timeout) = 0;

  absl::StatusOr<size_t> Receive(google::protobuf::MessageLite& header, std::span<std::byte> slot,
                                 Deadline& deadline) {
    while (true) {
      ZEROD_ASSIGN_OR_RETURN(const std::optional<size_t> size,
                             Receive(header, slot, Deadline::kSlice));
      if (size) return *size;
      ZEROD_RETURN_IF_ERROR(deadline.Continue());
    }
  }

  // Makes Receive fail, now and later.
  virtual void Close() = 0;

 protected:
  std::shared_ptr<const Mapping> slots_;
};

enum class LaneEnd { kTrainer, kDaemon };

// Headers travel as packets on `socket`; the slots are memory that the daemon shares.
std::unique_ptr<Lane> MakeShmLane(Descriptor socket, LaneEnd end);

// Headers and payloads travel on a Shard.Transfer stream, which must not be started yet.
std::unique_ptr<Lane> MakeGrpcLane(std::unique_ptr<rpc::Stream> stream, LaneEnd end);
// A trainer's end of one. Nothing has been sent on it yet.
absl::StatusOr<std::unique_ptr<Lane>> DialGrpcLane(const std::string& address,
                                                   const Credentials& credentials);

}  // namespace zerod
