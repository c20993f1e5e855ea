// Runs a CUDA grid on the calling thread, with a fiber for each thread that has to wait.
//
// A thread runs until it waits, and a warp until all of it waits for the block. Every other block
// starts its threads last to first. So a missing barrier shows as wrong values.
#pragma once

#include <vector_types.h>

#include <cstdint>

#include "absl/functional/function_ref.h"

// Grids run one at a time.
extern uint3 threadIdx;
extern uint3 blockIdx;

namespace zerod::emulator {

inline constexpr uint32_t kWarpThreads = 32;

// `threads` is that of a block, in whole warps. False if some thread waited for one that had ended,
// or that waited for something else.
bool RunGrid(dim3 blocks, uint32_t threads, absl::FunctionRef<void()> kernel);

void AwaitBlock();
// Waits for the whole warp, and returns the `value` of that `lane`.
uint64_t Exchange(uint64_t value, uint32_t lane);

}  // namespace zerod::emulator
