// Waiting for a GPU. It is always polled, since CUDA's own waits have no deadline.
#pragma once

#include <functional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/gpu/runtime.h"

namespace zerod::gpu {

// The timeout of work that needs nothing but the GPU, which other processes may be using too.
inline constexpr absl::Duration kWorkTimeout = absl::Seconds(60);

// `check` is asked every few milliseconds, and may end the wait with an error.
absl::Status Await(const Event& event, absl::Duration timeout = kWorkTimeout,
                   const std::function<absl::Status()>& check = nullptr);

// Waits for all the work that the stream has queued.
absl::Status Await(Stream& stream);

// Returns an event for the end of the work that was just queued. If `queued` is an error, it waits
// for the part that did start, so that its memory may be freed, and returns that error.
absl::StatusOr<Event> EndOf(Stream& stream, const absl::Status& queued);

}  // namespace zerod::gpu
