#include "client/background.h"

#include <utility>

#include "common/deadline.h"
#include "common/status.h"

namespace zerod::client {
namespace {

thread_local const Background* of_this_thread = nullptr;
// A ticket that a caller has kept from an earlier session must name no task of a later one.
std::atomic<uint64_t> last_ticket = 0;

}  // namespace

Background::~Background() {
  DropAll();
  {
    absl::MutexLock lock(&mutex_);
    stopped_ = true;
  }
  if (thread_.joinable()) thread_.join();
}

const Background* Background::OfThisThread() { return of_this_thread; }

uint64_t Background::Start(Task task) {
  if (!thread_.joinable()) thread_ = std::thread([this] { Run(); });
  absl::MutexLock lock(&mutex_);
  return queued_.emplace(++last_ticket, std::move(task)).first->first;
}

void Background::Run() {
  of_this_thread = this;
  const auto has_work = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopped_ || !queued_.empty();
  };
  absl::MutexLock lock(&mutex_);
  for (mutex_.Await(absl::Condition(&has_work)); !stopped_;
       mutex_.Await(absl::Condition(&has_work))) {
    auto next = queued_.extract(queued_.begin());
    running_ = next.key();
    mutex_.Unlock();
    absl::Status outcome = next.mapped()();
    next.mapped() = nullptr;  // what it holds may need a lock of the caller's
    mutex_.Lock();
    dropping_ = false;
    finished_[std::exchange(running_, 0)] = std::move(outcome);
  }
}

absl::Status Background::Wait(const std::function<bool()>& done, const Task& check) {
  const auto is_done = [&done] { return done(); };
  while (!mutex_.AwaitWithTimeout(absl::Condition(&is_done), Deadline::kSlice)) {
    mutex_.Unlock();
    absl::Status status = check();
    mutex_.Lock();
    if (!status.ok()) return status;
  }
  return absl::OkStatus();
}

absl::Status Background::Await(uint64_t ticket, const Task& check) {
  absl::MutexLock lock(&mutex_);
  const auto has_ended = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return (ticket == 0 || running_ != ticket) && !queued_.contains(ticket);
  };
  ZEROD_RETURN_IF_ERROR(Wait(has_ended, check));
  const auto outcome = finished_.extract(ticket);
  return outcome ? outcome.mapped() : Invalid("fetch ", ticket, " was dropped or awaited before");
}

absl::Status Background::AwaitIdle(const Task& check) {
  absl::MutexLock lock(&mutex_);
  return Wait([&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return running_ == 0 && queued_.empty(); },
              check);
}

absl::StatusOr<size_t> Background::AwaitAllBut(size_t count, const Task& check) {
  absl::MutexLock lock(&mutex_);
  const auto unfinished = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return queued_.size() + (running_ != 0 ? 1 : 0);
  };
  ZEROD_RETURN_IF_ERROR(
      Wait([&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return unfinished() <= count; }, check));
  for (const auto& [ticket, outcome] : std::exchange(finished_, {})) ZEROD_RETURN_IF_ERROR(outcome);
  return unfinished();
}

void Background::StopRunning() {
  const uint64_t ticket = running_;
  if (ticket == 0) return;
  dropping_ = true;
  const auto has_stopped = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return running_ != ticket; };
  mutex_.Await(absl::Condition(&has_stopped));
}

void Background::Drop(uint64_t ticket) {
  absl::MutexLock lock(&mutex_);
  queued_.erase(ticket);
  if (running_ == ticket) StopRunning();
  finished_.erase(ticket);
}

void Background::DropAll() {
  absl::MutexLock lock(&mutex_);
  queued_.clear();
  StopRunning();
  finished_.clear();
}

}  // namespace zerod::client
