// A lane's buffers in a GPU's memory, at the daemon's end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "common/gpu/nccl_link.h"
#include "common/lane/lane.h"
#include "server/shard/shard.h"
#include "server/tiers/gpus.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::server {

// The daemon allocates the buffers for this lane alone. Only the lane's thread may use the object.
class DeviceBuffers {
 public:
  // These two fill in `opened`. An error says why the lane can have no device buffers.
  static absl::StatusOr<std::unique_ptr<DeviceBuffers>> ForIpc(Gpus& gpus, const Shard& shard,
                                                               const v1::Request& open,
                                                               v1::Opened& opened);
  static absl::StatusOr<std::unique_ptr<DeviceBuffers>> ForNccl(Gpus& gpus, const Shard& shard,
                                                                const v1::Request& open,
                                                                v1::Opened& opened);

  ~DeviceBuffers();

  Card& card() const { return card_; }
  // Whether the trainer has mapped the buffers.
  bool is_exported() const { return !link_; }
  DeviceBuffer Buffer(uint64_t request) const;

  // Answers a DeviceCopy. `check` says whether the trainer is still wanted. An error ends the lane.
  absl::Status DeviceCopy(const v1::DeviceCopy& copy, Lane& lane,
                          const std::function<absl::Status()>& check);

 private:
  DeviceBuffers(Card& card, size_t buffers, size_t most_bytes)
      : card_(card), buffers_(buffers), most_bytes_(most_bytes) {}
  gpu::Gpu& gpu() const { return card_.gpu; }
  absl::Status Allocate();

  Card& card_;
  const size_t buffers_;
  const size_t most_bytes_;
  size_t buffer_bytes_ = 0;  // 0 until they are allocated
  int failures_in_a_row_ = 0;
  MemoryBudget::Reservation reservation_;
  gpu::Memory memory_;
  std::unique_ptr<gpu::Stream> stream_;
  gpu::Nccl* nccl_ = nullptr;
  std::optional<gpu::NcclLink> link_;
};

}  // namespace zerod::server
