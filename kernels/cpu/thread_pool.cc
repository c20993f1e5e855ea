#include "kernels/cpu/thread_pool.h"

namespace zerod::kernels {

// A loop lives on its caller's stack. Its counters are guarded by the pool's mutex.
struct ThreadPool::Loop {
  bool Ended() const { return ended == count; }

  absl::FunctionRef<void(size_t)> task;
  size_t count;
  size_t started = 0;
  size_t ended = 0;
};

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { Work(); });
}

ThreadPool::~ThreadPool() {
  {
    absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::ParallelFor(size_t count, absl::FunctionRef<void(size_t)> task) {
  if (count == 0) return;
  Loop loop{.task = task, .count = count};
  absl::MutexLock lock(&mutex_);
  open_loops_.push_back(&loop);
  while (loop.started < count) RunNextTask(loop);
  mutex_.Await(absl::Condition(&loop, &Loop::Ended));
}

void ThreadPool::Work() {
  absl::MutexLock lock(&mutex_);
  while (true) {
    mutex_.Await(absl::Condition(this, &ThreadPool::ShouldWake));
    if (stopping_) return;
    RunNextTask(*open_loops_[next_loop_++ % open_loops_.size()]);
  }
}

void ThreadPool::RunNextTask(Loop& loop) {
  const size_t index = loop.started++;
  if (loop.started == loop.count) std::erase(open_loops_, &loop);
  mutex_.Unlock();
  loop.task(index);
  mutex_.Lock();
  ++loop.ended;
}

}  // namespace zerod::kernels
