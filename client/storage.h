// A trainer's use of checkpoint storage, which may hang. A system call cannot be taken back, so the
// work is done by another thread, which is left behind if it gets no further.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/os/descriptor.h"
#include "common/status.h"

namespace zerod::client {

// As checkpoint::HungThreads does, for all threads of this process.
absl::Status AdmitToStorage(const std::string& directory);
std::shared_ptr<void> CountHungThread(const std::string& directory);

// What a thread that works in the storage shares with the one that waits for it.
class StorageCall {
 public:
  StorageCall(std::string directory, absl::Duration step_timeout)
      : directory_(std::move(directory)), step_timeout_(step_timeout) {}

  // The worker calls these two.
  void Begin();
  void End();

  // Gives the worker up with the error of `check`, or with DEADLINE_EXCEEDED once it has neither
  // read nor written for ten minutes. If half of the step timeout is less, that holds, so that the
  // other trainers learn the cause before their own wait ends.
  absl::Status Await(const std::function<absl::Status()>& check);
  // Keeps this result of CountHungThread, in place of any earlier one, until the worker ends.
  void CountAsHung(std::shared_ptr<void> count);

 private:
  const std::string directory_;
  const absl::Duration step_timeout_;
  absl::Mutex mutex_;
  // The kernel's counts of the worker's I/O. Without them, only the end of a call is progress.
  Descriptor counts_ ABSL_GUARDED_BY(mutex_);
  bool has_ended_ ABSL_GUARDED_BY(mutex_) = false;
  std::shared_ptr<void> as_hung_thread_ ABSL_GUARDED_BY(mutex_);
};

// The calls of one load, or the like, in one directory. For one thread.
class Storage {
 public:
  Storage(std::string directory, absl::Duration step_timeout, std::function<absl::Status()> check)
      : directory_(std::move(directory)), step_timeout_(step_timeout), check_(std::move(check)) {}

  // Work that has been started. Dropping this does not stop its thread.
  template <typename Result>
  struct Pending {
    std::shared_ptr<StorageCall> call;
    std::shared_ptr<Result> result;
  };

  // Starts `work` on a thread of its own. It may outlive this object, so it must own all that it
  // uses.
  template <typename Work, typename Result = std::invoke_result_t<Work>>
  absl::StatusOr<Pending<Result>> Start(Work work) {
    if (!std::exchange(has_begun_, true)) failure_ = AdmitToStorage(directory_);
    ZEROD_RETURN_IF_ERROR(failure_);
    Pending<Result> pending{std::make_shared<StorageCall>(directory_, step_timeout_),
                            std::make_shared<Result>()};
    std::thread([pending, work = std::move(work)] {
      pending.call->Begin();
      *pending.result = work();
      pending.call->End();
    }).detach();
    return pending;
  }

  // Returns the Status or StatusOr of the work, or an error of StorageCall::Await, after which
  // every call fails at once.
  template <typename Result>
  Result Await(const Pending<Result>& pending) {
    ZEROD_RETURN_IF_ERROR(failure_);
    ZEROD_RETURN_IF_ERROR(failure_ = pending.call->Await(check_));
    return std::move(*pending.result);
  }

  // Gives up pending work. Until its last thread has ended, all of it counts as one hung load.
  template <typename Pendings>
  void Abandon(const Pendings& pendings) const {
    const std::shared_ptr<void> count = CountHungThread(directory_);
    for (const auto& pending : pendings) pending.call->CountAsHung(count);
  }

  template <typename Work>
  std::invoke_result_t<Work> Call(Work work) {
    ZEROD_ASSIGN_OR_RETURN(const auto pending, Start(std::move(work)));
    return Await(pending);
  }

 private:
  const std::string directory_;
  const absl::Duration step_timeout_;
  const std::function<absl::Status()> check_;
  bool has_begun_ = false;
  absl::Status failure_;
};

// Shares an object that has open files. Closing them may hang too, so nobody waits for that.
template <typename T>
std::shared_ptr<T> ShareOpenFiles(T object) {
  return {new T(std::move(object)), [](T* last) { std::thread([last] { delete last; }).detach(); }};
}

}  // namespace zerod::client
