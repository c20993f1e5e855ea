// The daemon's --memory, or a part of its --gpu-memory. State, staging buffers and snapshots are
// reserved here before they are allocated.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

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

  // A cache holds spare memory that it can do without.
  class Cache {
   public:
    virtual ~Cache() = default;
    // Gives back at least `bytes`, or all that it has. It may wait for a disk.
    virtual void Shed(uint64_t bytes) = 0;
  };

  // `name` is what error messages call the budget.
  explicit MemoryBudget(uint64_t limit_bytes, const char* name = "--memory")
      : limit_bytes_(limit_bytes), name_(name) {}

  uint64_t limit_bytes() const { return limit_bytes_; }
  uint64_t free_bytes();

  // Reserves memory, and takes it from the caches if need be. It waits up to `patience`, since the
  // memory of a job that has just ended comes back a little later.
  absl::StatusOr<Reservation> Reserve(uint64_t bytes, absl::Duration patience);

  // Grow adds spare memory to a reservation, which may be empty, if that leaves some headroom and
  // no Reserve is waiting. Neither it nor Shrink tells the listener.
  bool Grow(Reservation& reservation, uint64_t bytes);
  void Shrink(Reservation& reservation, uint64_t bytes);

  // Moves so many of one reservation's bytes to another. Neither may be empty.
  static void Transfer(Reservation& from, Reservation& to, uint64_t bytes) {
    from.get_deleter().bytes -= bytes;
    to.get_deleter().bytes += bytes;
  }

  void AddCache(Cache* cache);
  // Waits until no call of the cache's Shed is running.
  void RemoveCache(Cache* cache);

  // A disposable cache sheds all that it has without waiting, so even copies may ask it to.
  void AddDisposable(Cache* cache);
  void RemoveDisposable(Cache* cache);
  void ShedDisposables();

  // `listener` gets the bytes in use, now and after each change. It must not call back in.
  void Watch(std::function<void(uint64_t)> listener);
  // Tells the listener again, in order with the changes.
  void Report();

 private:
  uint64_t Shortfall(uint64_t bytes) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void ShedCaches(uint64_t bytes) ABSL_LOCKS_EXCLUDED(mutex_);

  const uint64_t limit_bytes_;
  const char* const name_;
  absl::Mutex caches_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::vector<Cache*> caches_ ABSL_GUARDED_BY(caches_mutex_);
  absl::Mutex disposables_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::vector<Cache*> disposables_ ABSL_GUARDED_BY(disposables_mutex_);
  absl::Mutex mutex_;
  int waiting_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t used_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::function<void(uint64_t)> listener_ ABSL_GUARDED_BY(mutex_);
};

inline constexpr absl::Duration kReservePatience = absl::Seconds(3);

}  // namespace zerod::server
