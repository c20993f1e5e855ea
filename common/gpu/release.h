// Frees what a GPU's work may refer to, without hanging. CUDA waits, with no deadline, for all of a
// context's streams before it frees, closes or unpins memory, and NCCL does before an abort ends.
// An `owner` may be null.
#pragma once

#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace zerod::gpu {

// Longer than an NCCL transfer and its abort, for which a release on the same GPU may have to wait.
inline constexpr absl::Duration kReleaseTimeout = absl::Minutes(3);

// Drops `owner` on another thread, and waits as Await does. After an error that thread goes on, so
// pinned host memory must stay mapped, unless `owner` has the mapping too.
absl::Status Release(std::shared_ptr<const void> owner, absl::Duration timeout,
                     const std::function<absl::Status()>& check = nullptr);

// Keeps `owner` until the process ends. Use it for a GPU that is known to hang, where a release
// would only leave a thread stuck in the driver.
void Abandon(std::shared_ptr<const void> owner);

}  // namespace zerod::gpu
