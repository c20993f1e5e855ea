// A lane's buffers in a GPU's memory, at the trainer's end: the daemon's own, by CUDA IPC; or one
// from which NCCL sends and to which it receives.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "common/gpu/nccl_link.h"
#include "common/lane/lane.h"
#include "zerod/device.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::client {

class DeviceBuffers {
 public:
  // Describes the GPU for an Open request. An error of this or of Open says why there can be no
  // such buffers.
  static absl::StatusOr<v1::DeviceInfo> Describe(Device::Cuda cuda, bool over_nccl);
  // Makes them from that request's reply. `health` ends a wait for a transfer if it fails.
  static absl::StatusOr<std::unique_ptr<DeviceBuffers>> Open(Device::Cuda cuda, bool over_nccl,
                                                             const v1::Opened& opened,
                                                             std::function<absl::Status()> health);

  std::span<std::byte> Buffer(uint64_t request) const;
  // Copies between views and a buffer.
  absl::StatusOr<Device::Event> StartCopies(std::span<const Device::Copy> copies);

  bool connected() const { return !link_ || link_->connected(); }
  // A transfer that fails is tried once more, on a new communicator. With an Outcome the lane is
  // still whole. No request may be unanswered.
  absl::StatusOr<gpu::NcclLink::Outcome> DeviceCopy(Lane& lane, size_t bytes, bool to_daemon);
  // Says whether the GPU's own stream has failed in the last DeviceCopy.
  const absl::Status& stream_failure() const { return link_->stream_failure(); }

 private:
  explicit DeviceBuffers(gpu::Gpu& gpu) : gpu_(gpu) {}
  absl::Status Probe(const std::string& expected);
  absl::StatusOr<gpu::NcclLink::Outcome> TryCopy(Lane& lane, size_t bytes, bool to_daemon);

  gpu::Gpu& gpu_;
  std::function<absl::Status()> health_;
  size_t buffer_bytes_ = 0;
  gpu::Memory memory_;
  std::unique_ptr<gpu::Stream> stream_;
  std::optional<gpu::NcclLink> link_;
  std::vector<kernels::cuda::CopyTask> tasks_;
};

}  // namespace zerod::client
