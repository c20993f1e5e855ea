#include "kernels/cpu/thread_pool.h"

#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <ctime>
#include <thread>
#include <vector>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"

namespace zerod::kernels {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(20);

TEST(ThreadPoolTest, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (const size_t count : {0, 1, 2, 1000}) {
      std::vector<int> runs(count);
      pool.ParallelFor(count, [&](size_t i) { ++runs[i]; });
      EXPECT_EQ(runs, std::vector<int>(count, 1));
    }
  }
}

TEST(ThreadPoolTest, OneThreadIsTheCallerGoingInOrder) {
  ThreadPool pool(1);
  const std::thread::id caller = std::this_thread::get_id();
  size_t next = 0;
  pool.ParallelFor(10, [&](size_t i) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    EXPECT_EQ(i, next++);
  });
}

TEST(ThreadPoolTest, AllThreadsWorkAtOnceAndAreWaitedFor) {
  ThreadPool pool(4);
  const std::thread::id caller = std::this_thread::get_id();
  std::array<absl::Notification, 4> started;
  std::atomic<int> ended = 0;
  pool.ParallelFor(started.size(), [&](size_t i) {
    started[i].Notify();
    for (auto& other : started) EXPECT_TRUE(other.WaitForNotificationWithTimeout(kPatience));
    if (std::this_thread::get_id() != caller) absl::SleepFor(absl::Milliseconds(20));
    ++ended;
  });
  EXPECT_EQ(ended, 4);
}

TEST(ThreadPoolTest, ConcurrentAndNestedLoopsFinish) {
  ThreadPool pool(3);
  std::atomic<size_t> runs = 0;
  const auto inner = [&](size_t) { pool.ParallelFor(7, [&](size_t) { ++runs; }); };
  std::array<std::thread, 4> callers;
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (int i = 0; i < 100; ++i) pool.ParallelFor(5, inner);
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(runs, callers.size() * 100 * 5 * 7);
}

TEST(ThreadPoolTest, IdleThreadsSleep) {
  ThreadPool pool(4);
  pool.ParallelFor(100, [](size_t) {});
  const std::clock_t start = std::clock();
  absl::SleepFor(absl::Milliseconds(200));
  EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 20);
}

}  // namespace
}  // namespace zerod::kernels
