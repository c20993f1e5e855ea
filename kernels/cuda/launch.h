// Queues the CUDA kernels on a stream of the current device. tasks.h says what they do.
//
// Tasks travel as kernel parameters, so a call allocates nothing, waits for nothing and keeps no
// reference to them. After an error, some of the tasks may have been queued.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "kernels/cuda/tasks.h"
#include "kernels/rules.h"

namespace zerod::kernels::cuda {

// Loads every kernel now. CUDA would otherwise load each at its first launch, and may then wait for
// all that runs on the device, such as an NCCL kernel that is itself waiting.
cudaError_t LoadKernels();

cudaError_t Launch(cudaStream_t stream, std::span<const AccumulateTask> tasks);
cudaError_t Launch(cudaStream_t stream, std::span<const NormTask> tasks);
cudaError_t Launch(cudaStream_t stream, std::span<const CopyTask> tasks);
cudaError_t Launch(cudaStream_t stream, std::span<const HashTask> tasks);
cudaError_t Launch(cudaStream_t stream, const Rule& rule, DType model_dtype,
                   std::span<const UpdateTask> tasks);
cudaError_t Launch(cudaStream_t stream, const LambRule& rule, std::span<const ProbeTask> tasks);

}  // namespace zerod::kernels::cuda
