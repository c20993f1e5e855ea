// The right to use NCCL on a GPU, which one thread of a process has at a time.
//
// A trainer takes its turn before it asks a daemon for a transfer, and the daemon takes its own
// before it agrees. So whoever has a daemon's turn waits only for a trainer that is ready, and no
// cycle of waits can form, in whatever order the pairs come.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/gpu/runtime.h"
#include "common/status.h"

namespace zerod::gpu {

struct EndTurn {
  void operator()(Gpu::Turns* turns) const {
    absl::MutexLock lock(&turns->mutex);
    turns->taken = false;
  }
};
using Turn = std::unique_ptr<Gpu::Turns, EndTurn>;

inline absl::StatusOr<Turn> TakeTurn(Gpu& gpu, absl::Duration timeout) {
  Gpu::Turns& turns = gpu.nccl_turns;
  const auto is_free = [&]() ABSL_SHARED_LOCKS_REQUIRED(turns.mutex) { return !turns.taken; };
  absl::MutexLock lock(&turns.mutex);
  if (!turns.mutex.AwaitWithTimeout(absl::Condition(&is_free), timeout)) {
    return Unavailable("other NCCL transfers kept ", gpu.Name(), " busy for ",
                       absl::FormatDuration(timeout));
  }
  turns.taken = true;
  return Turn(&turns);
}

}  // namespace zerod::gpu
