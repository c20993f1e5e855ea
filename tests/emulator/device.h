// What nvcc gives a kernel, for the host's compiler. Include it before any kernel.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "tests/emulator/cudart.h"
#include "tests/emulator/grid.h"

// The toolkit's headers have made its other qualifiers empty.
#undef __shared__
#define __shared__ static
#undef __grid_constant__
#define __grid_constant__ &  // NOLINT(bugprone-macro-parentheses)
#undef __launch_bounds__
#define __launch_bounds__(...)

using std::min;

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline float __fsqrt_rn(float value) { return std::sqrt(value); }
inline void atomicAdd(unsigned long long* total, unsigned long long value) { *total += value; }

inline void __syncthreads() { zerod::emulator::AwaitBlock(); }
inline void __syncwarp() { zerod::emulator::Exchange(0, 0); }

namespace zerod::emulator {

// Only whole warps are emulated. From beyond the warp, a lane gets its own value.
template <typename T>
T Shuffle(uint32_t mask, T value, uint32_t lane) {
  if (mask != UINT32_MAX) std::abort();
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = Exchange(bits, lane < kWarpThreads ? lane : threadIdx.x % kWarpThreads);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

}  // namespace zerod::emulator

template <typename T>
T __shfl_down_sync(uint32_t mask, T value, uint32_t distance) {
  using zerod::emulator::kWarpThreads;
  return zerod::emulator::Shuffle(mask, value, threadIdx.x % kWarpThreads + distance);
}

template <typename T>
T __shfl_xor_sync(uint32_t mask, T value, uint32_t bits) {
  using zerod::emulator::kWarpThreads;
  return zerod::emulator::Shuffle(mask, value, threadIdx.x % kWarpThreads ^ bits);
}

inline int __any_sync(uint32_t mask, int holds) {
  for (uint32_t bit = 1; bit < zerod::emulator::kWarpThreads; bit *= 2) {
    holds |= __shfl_xor_sync(mask, holds, bit);
  }
  return holds;
}

template <typename... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 blocks, dim3 threads,
                             void** parameters, size_t /*shared_bytes*/, cudaStream_t stream) {
  const auto run = [&]<size_t... i>(std::index_sequence<i...>) {
    kernel(*static_cast<std::remove_reference_t<Parameters>*>(parameters[i])...);
  };
  return zerod::emulator::Launch(blocks, threads, stream,
                                 [&] { run(std::index_sequence_for<Parameters...>()); });
}
