#include "common/checkpoint/hung_threads.h"

#include "common/status.h"

namespace zerod::checkpoint {

std::shared_ptr<void> HungThreads::Add(const std::string& place) {
  absl::MutexLock lock(&mutex_);
  ++counts_[place];
  return {this, [self = shared_from_this(), place](void*) {
            absl::MutexLock again(&self->mutex_);
            if (--self->counts_[place] == 0) self->counts_.erase(place);
          }};
}

absl::Status HungThreads::Admit(const std::string& place) {
  const auto is_clear = [&]()
                            ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !counts_.contains(place); };
  absl::MutexLock lock(&mutex_);
  if (mutex_.AwaitWithTimeout(absl::Condition(&is_clear), kPatience) ||
      counts_.at(place) < kMostInOnePlace) {
    return absl::OkStatus();
  }
  return Fail(absl::StatusCode::kDeadlineExceeded, "the storage at ", place,
              " does not answer: ", counts_.at(place), " earlier saves or loads still hang there");
}

}  // namespace zerod::checkpoint
