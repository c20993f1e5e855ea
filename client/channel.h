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
#include "common/deadline.h"
#include "common/lane/lane.h"
#include "zerod/trainer.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::client {

// A wait that its Deadline ends leaves the channel whole, so the call can be repeated.
class Channel {
 public:
  // Gets each fetched part with its values.
  using Sink = std::function<void(const Part&, const std::byte*)>;

  // `open` is the Open request. `deadline` is copied for each wait, now and later.
  static absl::StatusOr<Channel> Open(const v1::Endpoint& endpoint, Transport transport,
                                      const v1::Request& open, const Deadline& deadline, Sink sink);

  // Adds the part to the frame being filled, whose header is `header` if the part is its first.
  // Unless it is a fetch, the values are copied now.
  absl::Status Add(const v1::Request& header, const Part& part);
  // Sends the frame being filled.
  absl::Status Flush();
  // Flushes, and waits for every reply.
  absl::Status Drain();
  // Drops the frame being filled, and will drop the values of fetches in flight.
  void Forget();

  Transport transport() const { return transport_; }

 private:
  Channel(std::string name, Deadline deadline, Sink sink)
      : name_(std::move(name)), deadline_(std::move(deadline)), sink_(std::move(sink)) {}

  absl::Status Connect(const v1::Endpoint& endpoint, Transport transport);
  absl::StatusOr<size_t> AwaitReply(std::span<std::byte> slot, Deadline deadline);
  absl::Status AwaitOldest();

  std::string name_;
  Deadline deadline_;
  Sink sink_;
  Transport transport_ = Transport::kGrpc;
  std::unique_ptr<Lane> lane_;
  uint64_t sent_ = 0;
  uint64_t answered_ = 0;
  // For each slot, the parts that its reply brings, and where in it each starts.
  std::array<std::vector<std::pair<Part, size_t>>, kLaneSlots> expected_;

  v1::Request frame_;
  size_t payload_bytes_ = 0;
  size_t header_bytes_ = 0;
  v1::Reply reply_;
};

}  // namespace zerod::client
