// The bound on a wait.
#pragma once

#include <functional>
#include <string>

#include "absl/time/time.h"
#include "common/status.h"

namespace zerod {

// A wait is cut into short slices. Between them the waiter asks Continue whether to go on.
class Deadline {
 public:
  static constexpr absl::Duration kSlice = absl::Milliseconds(50);

  // `check` may end the wait early by returning an error.
  explicit Deadline(absl::Duration timeout, std::function<absl::Status()> check = nullptr)
      : timeout_(timeout), check_(std::move(check)) {}

  Deadline WithTimeout(absl::Duration timeout) const { return Deadline(timeout, check_); }

  absl::Status Check() const { return check_ ? check_() : absl::OkStatus(); }

  // Call this after each slice without an answer. Like a Ticker, it counts slices, not clock time.
  absl::Status Continue(const std::string& peer = "") {
    ZEROD_RETURN_IF_ERROR(Check());
    waited_ += kSlice;
    if (waited_ < timeout_) return absl::OkStatus();
    return Fail(absl::StatusCode::kDeadlineExceeded, "no answer", peer.empty() ? "" : " from ",
                peer, " within ", absl::FormatDuration(timeout_));
  }

 private:
  absl::Duration timeout_;
  absl::Duration waited_;
  std::function<absl::Status()> check_;
};

}  // namespace zerod
