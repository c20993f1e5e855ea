#include "client/prefetcher.h"

#include <utility>

#include "common/deadline.h"
#include "common/status.h"

namespace zerod::client {
namespace {

thread_local bool is_prefetcher = false;

}  // namespace

Prefetcher::~Prefetcher() {
  DropAll();
  {
    absl::MutexLock lock(&mutex_);
    stopped_ = true;
  }
  if (thread_.joinable()) thread_.join();
}

bool Prefetcher::IsThisThread() { return is_prefetcher; }

uint64_t Prefetcher::Start(Task fetch) {
  if (!thread_.joinable()) thread_ = std::thread([this] { Run(); });
  absl::MutexLock lock(&mutex_);
  queued_[++last_ticket_] = std::move(fetch);
  return last_ticket_;
}

void Prefetcher::Run() {
  is_prefetcher = true;
  const auto has_work = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopped_ || !queued_.empty();
  };
  absl::MutexLock lock(&mutex_);
  for (mutex_.Await(absl::Condition(&has_work)); !stopped_;
       mutex_.Await(absl::Condition(&has_work))) {
    const auto next = queued_.extract(queued_.begin());
    running_ = next.key();
    mutex_.Unlock();
    absl::Status outcome = next.mapped()();
    mutex_.Lock();
    dropping_ = false;
    finished_[std::exchange(running_, 0)] = std::move(outcome);
  }
}

absl::Status Prefetcher::Wait(const std::function<bool()>& done, const Task& check) {
  const auto is_done = [&done] { return done(); };
  while (!mutex_.AwaitWithTimeout(absl::Condition(&is_done), Deadline::kSlice)) {
    mutex_.Unlock();
    absl::Status status = check();
    mutex_.Lock();
    if (!status.ok()) return status;
  }
  return absl::OkStatus();
}

absl::Status Prefetcher::Await(uint64_t ticket, const Task& check) {
  absl::MutexLock lock(&mutex_);
  const auto has_ended = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return (ticket == 0 || running_ != ticket) && !queued_.contains(ticket);
  };
  ZEROD_RETURN_IF_ERROR(Wait(has_ended, check));
  const auto outcome = finished_.extract(ticket);
  return outcome ? outcome.mapped() : Invalid("fetch ", ticket, " was dropped or awaited before");
}

absl::Status Prefetcher::AwaitIdle(const Task& check) {
  absl::MutexLock lock(&mutex_);
  return Wait([&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return running_ == 0 && queued_.empty(); },
              check);
}

void Prefetcher::StopRunning() {
  const uint64_t ticket = running_;
  if (ticket == 0) return;
  dropping_ = true;
  const auto has_stopped = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return running_ != ticket; };
  mutex_.Await(absl::Condition(&has_stopped));
}

void Prefetcher::Drop(uint64_t ticket) {
  absl::MutexLock lock(&mutex_);
  queued_.erase(ticket);
  if (running_ == ticket) StopRunning();
  finished_.erase(ticket);
}

void Prefetcher::DropAll() {
  absl::MutexLock lock(&mutex_);
  queued_.clear();
  StopRunning();
  finished_.clear();
}

}  // namespace zerod::client
