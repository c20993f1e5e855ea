// Periodic work on a thread of its own.
#pragma once

#include <functional>
#include <thread>

#include "absl/synchronization/notification.h"
#include "absl/time/time.h"

namespace zerod {

// Ticks that a stopped process misses are not made up. Leases are counted in ticks, so a process
// that wakes from Ctrl-Z or a suspend does not blame its peers for the time that it slept.
class Ticker {
 public:
  Ticker(absl::Duration period, std::function<void()> tick)
      : thread_([this, period, tick = std::move(tick)] {
          while (!stop_.WaitForNotificationWithTimeout(period)) tick();
        }) {}

  // Waits for a tick that is running.
  ~Ticker() {
    stop_.Notify();
    thread_.join();
  }

 private:
  absl::Notification stop_;
  std::thread thread_;
};

}  // namespace zerod
