// The accelerator that has a trainer's tensors.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace zerod {

namespace gpu {
class Runtime;
}

// CudaDevice gives one. Implement it for another kind of accelerator, which can then use the cpu
// and nvme tiers. The trainer calls Mark and Pin on its caller's thread, and the rest on its own.
class Device {
 public:
  // Whether the work before it has ended. It is polled, and must not block for long.
  using Event = std::function<absl::StatusOr<bool>()>;
  struct Copy {
    std::byte* to;
    const std::byte* from;
    size_t bytes;
  };
  enum class Direction { kToHost, kToDevice };
  struct Cuda {
    int ordinal = 0;
    gpu::Runtime* runtime = nullptr;  // null: the process's own
  };

  virtual ~Device() = default;

  // Returns an event that follows all that the caller has queued so far. The trainer touches no
  // view before it ends.
  virtual absl::StatusOr<Event> Mark() = 0;
  // Copies on a side stream for that direction, which does not wait for the caller's.
  virtual absl::StatusOr<Event> StartCopies(Direction direction, std::span<const Copy> copies) = 0;
  // Pins the memory until the result is dropped, which may be on a new thread, and after the
  // trainer has gone. Returns null if the memory cannot be pinned, and is to be copied as it is.
  virtual absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> host) = 0;

  // CUDA IPC and the nccl transport need it.
  virtual std::optional<Cuda> cuda() const { return std::nullopt; }
};

// `stream` is the cudaStream_t on which the caller computes.
absl::StatusOr<std::shared_ptr<Device>> CudaDevice(Device::Cuda gpu, void* stream = nullptr);

// Returns a value for TrainerOptions::gpus. An error says why this build cannot use that GPU.
absl::StatusOr<std::string> CudaUuid(Device::Cuda gpu);

}  // namespace zerod
