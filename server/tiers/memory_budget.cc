#include "server/tiers/memory_budget.h"

#include "common/status.h"
#include "common/text.h"

namespace zerod::server {

void MemoryBudget::Release::operator()(MemoryBudget* budget) const {
  absl::MutexLock lock(&budget->mutex_);
  budget->used_bytes_ -= bytes;
  if (budget->listener_) budget->listener_(budget->used_bytes_);
}

absl::StatusOr<MemoryBudget::Reservation> MemoryBudget::Reserve(uint64_t bytes,
                                                                absl::Duration patience) {
  absl::MutexLock lock(&mutex_);
  const auto fits = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return bytes <= limit_bytes_ - used_bytes_;
  };
  if (!mutex_.AwaitWithTimeout(absl::Condition(&fits), patience)) {
    return Fail(absl::StatusCode::kResourceExhausted, "it needs ", FormatBytes(bytes),
                " more, but ", FormatBytes(used_bytes_), " of its --memory of ",
                FormatBytes(limit_bytes_), " are in use");
  }
  used_bytes_ += bytes;
  if (listener_) listener_(used_bytes_);
  return Reservation(this, Release{bytes});
}

bool MemoryBudget::Grow(Reservation& reservation, uint64_t bytes) {
  absl::MutexLock lock(&mutex_);
  if (bytes > limit_bytes_ - used_bytes_) return false;
  used_bytes_ += bytes;
  if (!reservation) reservation = Reservation(this, Release{});
  reservation.get_deleter().bytes += bytes;
  return true;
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
