#include "kernels/cpu/thread_pool.h"

#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace zerod::kernels {

class ThreadPool::Impl {
 public:
  explicit Impl(int threads) {
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { Work(); });
  }

  ~Impl() {
    {
      absl::MutexLock lock(&mutex_);
      stopping_ = true;
    }
    for (std::thread& worker : workers_) worker.join();
  }

  void ParallelFor(size_t count, absl::FunctionRef<void(size_t)> task) ABSL_LOCKS_EXCLUDED(mutex_) {
    if (count == 0) return;
    Loop loop{.task = task, .count = count};
    absl::MutexLock lock(&mutex_);
    open_loops_.push_back(&loop);
    while (loop.started < count) RunNextTask(loop);
    mutex_.Await(absl::Condition(&loop, &Loop::Ended));
  }

 private:
  // Lives on its caller's stack. The counters are guarded by mutex_.
  struct Loop {
    bool Ended() const { return ended == count; }

    absl::FunctionRef<void(size_t)> task;
    size_t count;
    size_t started = 0;
    size_t ended = 0;
  };

  bool ShouldWake() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !open_loops_.empty();
  }

  void Work() ABSL_LOCKS_EXCLUDED(mutex_) {
    absl::MutexLock lock(&mutex_);
    while (true) {
      mutex_.Await(absl::Condition(this, &Impl::ShouldWake));
      if (stopping_) return;
      RunNextTask(*open_loops_[next_loop_++ % open_loops_.size()]);
    }
  }

  // Releases the mutex while the task runs.
  void RunNextTask(Loop& loop) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const size_t index = loop.started++;
    if (loop.started == loop.count) std::erase(open_loops_, &loop);
    mutex_.Unlock();
    loop.task(index);
    mutex_.Lock();
    ++loop.ended;
  }

  absl::Mutex mutex_;
  std::vector<Loop*> open_loops_ ABSL_GUARDED_BY(mutex_);  // those with tasks yet to start
  size_t next_loop_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> workers_;
};

ThreadPool::ThreadPool(int threads) : impl_(std::make_unique<Impl>(threads)) {}

ThreadPool::~ThreadPool() = default;

void ThreadPool::ParallelFor(size_t count, absl::FunctionRef<void(size_t)> task) {
  impl_->ParallelFor(count, task);
}

}  // namespace zerod::kernels
