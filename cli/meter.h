// Shows on standard error how far a long operation is.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <string>
#include <utility>

#include "absl/time/clock.h"
#include "common/text.h"

namespace zerod::cli {

// A terminal gets one line that is redrawn, and anything else a new line every few seconds.
class Meter {
 public:
  explicit Meter(std::string verb) : verb_(std::move(verb)) {}
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  ~Meter() {
    if (drawn_) std::fputs("\r\033[K", stderr);
  }

  void Show(uint64_t done_bytes, uint64_t total_bytes) {
    if (total_bytes == 0 || absl::Now() < due_) return;
    due_ = absl::Now() + (redraws_ ? absl::Milliseconds(200) : absl::Seconds(5));
    drawn_ = redraws_;
    std::fprintf(stderr, redraws_ ? "\r\033[K%s: %s" : "%s: %s\n", verb_.c_str(),
                 FormatProgress(done_bytes, total_bytes).c_str());
  }

 private:
  const std::string verb_;
  const bool redraws_ = isatty(STDERR_FILENO) != 0;
  absl::Time due_ = absl::Now() + absl::Milliseconds(500);
  bool drawn_ = false;
};

}  // namespace zerod::cli
