#include "common/gpu/await.h"

#include <chrono>
#include <thread>

#include "common/status.h"

namespace zerod::gpu {

absl::Status Await(const Event& event, absl::Duration timeout,
                   const std::function<absl::Status()>& check) {
  using Clock = std::chrono::steady_clock;
  // Most waits are on a step's critical path, and end sooner than a sleeping thread wakes.
  constexpr absl::Duration kSpin = absl::Milliseconds(2);
  constexpr absl::Duration kCheckPeriod = absl::Milliseconds(5);
  // Time in which the process was stopped does not count.
  constexpr absl::Duration kLongestPause = absl::Seconds(1);
  absl::Duration waited;
  absl::Duration checked;
  for (Clock::time_point last = Clock::now();;) {
    ZEROD_ASSIGN_OR_RETURN(const bool done, event());
    if (done) return absl::OkStatus();
    if (waited >= timeout) {
      return Fail(absl::StatusCode::kDeadlineExceeded, "the GPU did not finish its work within ",
                  absl::FormatDuration(timeout));
    }
    if (check && waited - checked >= kCheckPeriod) {
      checked = waited;
      ZEROD_RETURN_IF_ERROR(check());
    }
    waited < kSpin ? std::this_thread::yield()
                   : std::this_thread::sleep_for(std::chrono::microseconds(20));
    const Clock::time_point now = Clock::now();
    waited += std::min(absl::FromChrono(now - std::exchange(last, now)), kLongestPause);
  }
}

absl::Status Await(Stream& stream) {
  ZEROD_ASSIGN_OR_RETURN(const Event event, stream.Record());
  return Await(event);
}

absl::StatusOr<Event> EndOf(Stream& stream, const absl::Status& queued) {
  if (queued.ok()) return stream.Record();
  Await(stream).IgnoreError();
  return queued;
}

}  // namespace zerod::gpu
