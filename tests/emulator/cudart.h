// The part of the CUDA runtime that zerod calls, on main memory. Work runs within the call that
// queues it; the doubles in tests/cpp/gpu check its order.
//
// There are two GPUs, the same in every process. New memory is all 0xFF, and ends at a page that
// faults. A call that would have made a context on the first GPU, or that names another GPU's
// stream, is an error.
#pragma once

#include <cuda_runtime_api.h>

#include "absl/functional/function_ref.h"

namespace zerod::emulator {

// The calling thread's, or -1.
int CurrentGpu();

cudaError_t Launch(dim3 blocks, dim3 threads, cudaStream_t stream,
                   absl::FunctionRef<void()> kernel);

}  // namespace zerod::emulator
