// The daemon's --memory: state and staging are reserved here before they are allocated.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace zerod::server {

// Thread-safe. It must outlive its reservations.
class MemoryBudget {
 public:
  struct Release {
    void operator()(MemoryBudget* budget) const;
    uint64_t bytes = 0;
  };
  using Reservation = std::unique_ptr<MemoryBudget, Release>;

  explicit MemoryBudget(uint64_t limit_bytes) : limit_bytes_(limit_bytes) {}

  // Waits up to `patience`, since what a job that has just ended held comes back a little later.
  absl::StatusOr<Reservation> Reserve(uint64_t bytes, absl::Duration patience);

  // Adds to a reservation, which may be empty, if there is room now. The listener is not told.
  bool Grow(Reservation& reservation, uint64_t bytes);

  // `listener` gets the bytes in use, now and after each change. It must not call back in.
  void Watch(std::function<void(uint64_t)> listener);
  // Tells the listener again, in order with the changes.
  void Report();

 private:
  const uint64_t limit_bytes_;
  absl::Mutex mutex_;
  uint64_t used_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::function<void(uint64_t)> listener_ ABSL_GUARDED_BY(mutex_);
};

inline constexpr absl::Duration kReservePatience = absl::Seconds(3);

}  // namespace zerod::server
