// A trainer's end of one lane: packs chunk views into frames, and keeps a few frames in flight.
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
#include "client/chunk_view.h"
#include "client/route.h"
#include "common/deadline.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::client {

// A wait that its Deadline ends leaves the channel whole, so the call can be repeated.
//
// A device copies one frame's values while it is given the next frame's, so that its link never
// idles. Views on it must therefore stay until FinishCopies, Flush, Drain or Forget has returned.
class Channel {
 public:
  // Gets each fetched chunk view that passed through main memory, with its values. It is to copy
  // those of a chunk view that is not on a device.
  using Sink = std::function<void(const ChunkView&, const std::byte*)>;

  // `deadline` is copied for each wait.
  Channel(Route route, Deadline deadline, Sink sink)
      : route_(std::move(route)), deadline_(std::move(deadline)), sink_(std::move(sink)) {}

  // Adds it to the frame being filled, whose header is `header` if the frame is still empty.
  // Unless it is a fetch, the values are copied now or, from a device, by the next FinishCopies.
  absl::Status Add(const v1::Request& header, const ChunkView& part);
  // Waits for the device's copies, and sends the full frames that were waiting for them.
  absl::Status FinishCopies();
  // Sends the frame being filled.
  absl::Status Flush();
  // Flushes, and sends a request that has no pieces.
  absl::Status SendBare(const v1::Request& header);
  // Flushes, and waits for every reply.
  absl::Status Drain();
  // Drops the frame being filled, and will drop the values of fetches in flight.
  void Forget();

  const Route& route() const { return route_; }

 private:
  // A request, from its first chunk view until its buffer is free again.
  struct Frame {
    v1::Request request;
    size_t payload_bytes = 0;
    // What the reply to a fetch brings, and where in the buffer each chunk view starts.
    std::vector<std::pair<ChunkView, size_t>> expected;
    // The end of the device's copies into the buffer or out of it, if there may be any.
    Device::Event copying;
  };

  Frame& FrameOf(uint64_t request) { return frames_[request % kLaneBuffers]; }
  std::span<std::byte> Buffer(uint64_t request, bool on_device) const;
  absl::Status BeginFrame(const v1::Request& header, const ChunkView& part);
  // Takes no more chunk views into the frame being filled, and sends it as soon as it has its
  // values.
  absl::Status EndFrame();
  void QueueCopies(const ChunkView& part, std::byte* in_buffer, Device::Direction direction);
  // Starts the copies that are queued. The direction is that of a push or a fetch, also if the
  // buffer is on the device.
  absl::Status StartCopies(Frame& frame, Device::Direction direction);
  absl::Status AwaitCopies(Frame& frame);
  // Sends full frames, until only so many are left.
  absl::Status SendAllBut(uint64_t frames);
  absl::Status AwaitOldest();

  Route route_;
  Deadline deadline_;
  Sink sink_;
  // Counts of frames: answered_ <= sent_ <= filled_.
  uint64_t filled_ = 0;
  uint64_t sent_ = 0;
  uint64_t answered_ = 0;
  std::array<Frame, kLaneBuffers> frames_;
  bool is_filling_ = false;
  bool last_was_over_nccl_ = false;
  size_t header_bytes_ = 0;
  std::vector<Device::Copy> copies_;
  const std::byte* last_copied_view_ = nullptr;
  // Once a copy or an NCCL transfer has failed, no buffer can be trusted, so nothing more is sent.
  absl::Status failure_;
  v1::Reply reply_;
};

}  // namespace zerod::client
