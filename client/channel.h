// A trainer's end of one lane: packs parts into frames, and keeps a few frames in flight.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/parts.h"
#include "client/route.h"
#include "common/deadline.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::client {

// A wait that its Deadline ends leaves the channel whole, so the call can be repeated. No call
// returns while a device is copying.
class Channel {
 public:
  // Gets each fetched part that passed through main memory, with its values. It is to copy those of
  // a part that is not on a device.
  using Sink = std::function<void(const Part&, const std::byte*)>;

  // `deadline` is copied for each wait.
  Channel(Route route, Deadline deadline, Sink sink)
      : route_(std::move(route)), deadline_(std::move(deadline)), sink_(std::move(sink)) {}

  // Adds the part to the frame being filled, whose header is `header` if the part is its first.
  // Unless it is a fetch, the values are copied now or, from a device, by the next Settle.
  absl::Status Add(const v1::Request& header, const Part& part);
  absl::Status Settle() { return CopyOnDevice(Device::Direction::kToHost, frame_.on_device()); }
  // Sends the frame being filled.
  absl::Status Flush();
  // Flushes, and sends a push that has no pieces.
  absl::Status SendBare(const v1::Request& header);
  // Flushes, and waits for every reply.
  absl::Status Drain();
  // Drops the frame being filled, and will drop the values of fetches in flight.
  void Forget();

  const Route& route() const { return route_; }

 private:
  // What the reply to a fetch brings.
  struct Expected {
    bool on_device = false;
    std::vector<std::pair<Part, size_t>> parts;  // and where in the slot each starts
  };

  std::span<std::byte> Slot(uint64_t request, bool on_device) const;
  absl::Status BeginFrame(const v1::Request& header, const Part& part);
  void QueueCopies(const Part& part, std::byte* in_slot, Device::Direction direction);
  // The direction is that of a push or a fetch, also if the slot is on the device.
  absl::Status CopyOnDevice(Device::Direction direction, bool slot_on_device);
  absl::Status SendFrame();
  absl::Status AwaitOldest();

  Route route_;
  Deadline deadline_;
  Sink sink_;
  uint64_t sent_ = 0;
  uint64_t answered_ = 0;
  std::array<Expected, kLaneSlots> expected_;

  v1::Request frame_;
  size_t payload_bytes_ = 0;
  size_t header_bytes_ = 0;
  std::vector<Device::Copy> copies_;
  const std::byte* last_copied_view_ = nullptr;
  v1::Reply reply_;
};

}  // namespace zerod::client
