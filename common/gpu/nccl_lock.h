// The lock on a GPU's use of NCCL, which one thread of a process holds at a time.
//
// A trainer takes its lock before it asks a daemon for a transfer, and the daemon takes its own
// before it agrees. So whoever holds a daemon's lock waits only for a trainer that is ready, and no
// cycle of waits can form, in whatever order the pairs come.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/gpu/runtime.h"
#include "common/status.h"

namespace zerod::gpu {

struct UnlockNccl {
  void operator()(Gpu::NcclLockState* state) const {
    absl::MutexLock lock(&state->mutex);
    state->taken = false;
  }
};
using NcclLock = std::unique_ptr<Gpu::NcclLockState, UnlockNccl>;

inline absl::StatusOr<NcclLock> LockNccl(Gpu& gpu, absl::Duration timeout) {
  Gpu::NcclLockState& state = gpu.nccl_lock;
  const auto is_free = [&]() ABSL_SHARED_LOCKS_REQUIRED(state.mutex) { return !state.taken; };
  absl::MutexLock lock(&state.mutex);
  if (!state.mutex.AwaitWithTimeout(absl::Condition(&is_free), timeout)) {
    return Unavailable("other NCCL transfers kept ", gpu.Name(), " busy for ",
                       absl::FormatDuration(timeout));
  }
  state.taken = true;
  return NcclLock(&state);
}

}  // namespace zerod::gpu
