#include "server/tiers/memory_budget.h"

#include <algorithm>

#include "common/deadline.h"
#include "common/footprint.h"
#include "common/status.h"
#include "common/text.h"

namespace zerod::server {

void MemoryBudget::Release::operator()(MemoryBudget* budget) const {
  absl::MutexLock lock(&budget->mutex_);
  budget->used_bytes_ -= bytes;
  if (budget->listener_) budget->listener_(budget->used_bytes_);
}

uint64_t MemoryBudget::Shortfall(uint64_t bytes) const {
  return bytes - std::min(bytes, limit_bytes_ - used_bytes_);
}

uint64_t MemoryBudget::free_bytes() {
  absl::MutexLock lock(&mutex_);
  return limit_bytes_ - used_bytes_;
}

void MemoryBudget::ShedDisposables() {
  absl::MutexLock lock(&disposables_mutex_);
  for (Cache* cache : disposables_) cache->Shed(UINT64_MAX);
}

void MemoryBudget::ShedCaches(uint64_t bytes) {
  ShedDisposables();
  absl::MutexLock lock(&caches_mutex_);
  for (Cache* cache : caches_) {
    mutex_.Lock();
    const uint64_t missing = Shortfall(bytes);
    mutex_.Unlock();
    if (missing > 0) cache->Shed(missing);
  }
}

absl::StatusOr<MemoryBudget::Reservation> MemoryBudget::Reserve(uint64_t bytes,
                                                                absl::Duration patience) {
  absl::MutexLock lock(&mutex_);
  const auto fits = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return Shortfall(bytes) == 0; };
  ++waiting_;
  // Another Reserve may take what was shed for this one.
  for (Deadline deadline(patience); !fits() && bytes <= limit_bytes_;) {
    mutex_.Unlock();
    ShedCaches(bytes);
    mutex_.Lock();
    if (mutex_.AwaitWithTimeout(absl::Condition(&fits), Deadline::kSlice)) break;
    if (!deadline.Continue().ok()) break;
  }
  --waiting_;
  if (!fits()) {
    return Fail(absl::StatusCode::kResourceExhausted, "it needs ", FormatBytes(bytes),
                " more, but ", FormatBytes(used_bytes_), " of its ", name_, " of ",
                FormatBytes(limit_bytes_), " are in use");
  }
  used_bytes_ += bytes;
  if (listener_) listener_(used_bytes_);
  return Reservation(this, Release{bytes});
}

bool MemoryBudget::Grow(Reservation& reservation, uint64_t bytes) {
  absl::MutexLock lock(&mutex_);
  if (waiting_ > 0 || Shortfall(bytes + HeadroomBytes(limit_bytes_)) > 0) return false;
  used_bytes_ += bytes;
  if (!reservation) reservation = Reservation(this, Release{});
  reservation.get_deleter().bytes += bytes;
  return true;
}

void MemoryBudget::Shrink(Reservation& reservation, uint64_t bytes) {
  absl::MutexLock lock(&mutex_);
  used_bytes_ -= bytes;
  reservation.get_deleter().bytes -= bytes;
}

void MemoryBudget::AddCache(Cache* cache) {
  absl::MutexLock lock(&caches_mutex_);
  caches_.push_back(cache);
}

void MemoryBudget::RemoveCache(Cache* cache) {
  absl::MutexLock lock(&caches_mutex_);
  std::erase(caches_, cache);
}

void MemoryBudget::AddDisposable(Cache* cache) {
  absl::MutexLock lock(&disposables_mutex_);
  disposables_.push_back(cache);
}

void MemoryBudget::RemoveDisposable(Cache* cache) {
  absl::MutexLock lock(&disposables_mutex_);
  std::erase(disposables_, cache);
}

void MemoryBudget::Watch(std::function<void(uint64_t)> listener) {
  absl::MutexLock lock(&mutex_);
  listener_ = std::move(listener);
  if (listener_) listener_(used_bytes_);
}

void MemoryBudget::Report() {
  absl::MutexLock lock(&mutex_);
  if (listener_) listener_(used_bytes_);
}

}  // namespace zerod::server
