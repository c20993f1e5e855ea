#include "client/storage.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "common/checkpoint/hung_threads.h"
#include "common/deadline.h"

namespace zerod::client {
namespace {

// As long as a save may stall. It outlasts the failover of a file server.
constexpr absl::Duration kLongestStall = absl::Minutes(10);

// They belong to the process, and outlive every trainer.
checkpoint::HungThreads& HungThreadsOfProcess() {
  static const auto* const hung_threads =
      new std::shared_ptr(std::make_shared<checkpoint::HungThreads>());
  return **hung_threads;
}

// The folders of a run's saves, such as Trainer's checkpoint-N, are in one place.
std::string PlaceOf(const std::string& directory) {
  const size_t slash = directory.rfind('/', directory.find_last_not_of('/'));
  return directory.substr(0, std::max<size_t>(1, slash));
}

// It is empty if the file cannot be read.
std::string TextOf(const Descriptor& file) {
  std::string text(512, 0);
  text.resize(std::max<ssize_t>(0, pread(file.get(), text.data(), text.size(), 0)));
  return text;
}

}  // namespace

absl::Status AdmitToStorage(const std::string& directory) {
  return HungThreadsOfProcess().Admit(PlaceOf(directory));
}

std::shared_ptr<void> CountHungThread(const std::string& directory) {
  return HungThreadsOfProcess().Add(PlaceOf(directory));
}

void StorageCall::Begin() {
  absl::MutexLock lock(&mutex_);
  counts_ = Descriptor(open("/proc/thread-self/io", O_RDONLY | O_CLOEXEC));
}

void StorageCall::End() {
  absl::MutexLock lock(&mutex_);
  has_ended_ = true;
  as_hung_thread_.reset();
}

void StorageCall::CountAsHung(std::shared_ptr<void> count) {
  absl::MutexLock lock(&mutex_);
  if (!has_ended_) as_hung_thread_ = std::move(count);
}

absl::Status StorageCall::Await(const std::function<absl::Status()>& check) {
  const absl::Duration patience = std::min(kLongestStall, step_timeout_ / 2);
  absl::MutexLock lock(&mutex_);
  std::string counts;
  // Time is counted in slices, so that a process that was stopped does not blame the storage.
  for (absl::Duration stalled;
       !mutex_.AwaitWithTimeout(absl::Condition(&has_ended_), Deadline::kSlice);) {
    mutex_.Unlock();
    absl::Status status = check();
    mutex_.Lock();
    const std::string before = std::exchange(counts, TextOf(counts_));
    stalled = counts == before ? stalled + Deadline::kSlice : absl::ZeroDuration();
    if (status.ok() && !has_ended_ && stalled >= patience) {
      status = Fail(absl::StatusCode::kDeadlineExceeded, "the storage at ", directory_,
                    " does not answer, and was given up after ", absl::FormatDuration(patience));
    }
    if (status.ok()) continue;
    if (!has_ended_) as_hung_thread_ = CountHungThread(directory_);
    return status;
  }
  return absl::OkStatus();
}

}  // namespace zerod::client
