// From a Device to the CUDA seam.
#pragma once

#include "absl/status/statusor.h"
#include "common/gpu/runtime.h"
#include "zerod/device.h"

namespace zerod::client {

gpu::Runtime& RuntimeOf(Device::Cuda cuda);
absl::StatusOr<gpu::Gpu*> FindGpu(Device::Cuda cuda);
// As Device::Pin.
std::shared_ptr<void> PinForCuda(Device::Cuda cuda, std::span<std::byte> host);

}  // namespace zerod::client
