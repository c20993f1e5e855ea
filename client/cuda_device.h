// Connects a Device to the CUDA seam.
#pragma once

#include "absl/status/statusor.h"
#include "common/gpu/runtime.h"
#include "zerod/device.h"

namespace zerod::client {

gpu::Runtime& RuntimeOf(Device::Cuda cuda);
absl::StatusOr<gpu::Gpu*> FindGpu(Device::Cuda cuda);
// CudaDevice, for a caller that changes its cudaStream_t. Mark asks which it is.
absl::StatusOr<std::shared_ptr<Device>> MakeCudaDevice(
    Device::Cuda cuda, std::function<absl::StatusOr<void*>()> current_stream);

}  // namespace zerod::client
