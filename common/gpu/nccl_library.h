// NCCL's shared library behind the seam of nccl.h. It needs neither NCCL's header nor CUDA's.
#pragma once

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/gpu/nccl.h"

namespace zerod::gpu {

// Runs `call` with the GPU as the thread's current device, which is how NCCL learns of it. It
// returns an error without running `call` if the device cannot be set.
using OnGpu = absl::Status (*)(const Gpu& gpu, absl::FunctionRef<absl::Status()> call);

// Looks where Runtime::LoadNccl says, and needs no driver. The library is never closed. The result
// must outlive its communicators. FAILED_PRECONDITION says what was tried.
absl::StatusOr<std::unique_ptr<Nccl>> LoadNcclLibrary(const std::string& path, OnGpu on_gpu);

}  // namespace zerod::gpu
