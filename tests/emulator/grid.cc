#include "tests/emulator/grid.h"

#include <setjmp.h>
#include <ucontext.h>

#include <array>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

uint3 threadIdx;
uint3 blockIdx;

namespace zerod::emulator {
namespace {

// One without a `start` stands for the thread's own stack.
class Fiber {
 public:
  explicit Fiber(void (*start)() = nullptr) : start_(start) {}

  // swapcontext would make a system call each time, which takes longer than all the rest.
  [[gnu::noinline]] void SwitchTo(Fiber& next) {
    if (_setjmp(place_) == 0) next.Resume();
  }

 private:
  [[gnu::noinline]] void Resume() {
    if (start_ == nullptr) _longjmp(place_, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stack_.data(), .ss_size = stack_.size()};
    makecontext(&context, std::exchange(start_, nullptr), 0);
    setcontext(&context);
  }

  void (*start_)();
  jmp_buf place_;
  std::array<std::byte, 32 << 10> stack_;
};

struct Warp {
  std::vector<Fiber*> waiting;
  uint64_t exchanges = 0;
  // A lane may begin the next exchange before the others have read this one.
  std::array<std::array<uint64_t, kWarpThreads>, 2> values{};
};

class Grid;
Grid* running_grid = nullptr;

class Grid {
 public:
  Grid(dim3 blocks, uint32_t threads, absl::FunctionRef<void()> kernel)
      : blocks_(blocks), threads_(threads), kernel_(kernel), warps_(threads / kWarpThreads) {}

  bool Run() {
    blockIdx = {0, 0, 0};
    running_ = IdleFiber();
    caller_.SwitchTo(*running_);
    return blockIdx.y == blocks_.y;
  }

  void AwaitBlock() { Meet(waiting_, threads_); }

  uint64_t Exchange(uint64_t value, uint32_t lane) {
    Warp& warp = warps_[threadIdx.x / kWarpThreads];
    auto& values = warp.values[warp.exchanges % 2];
    values[threadIdx.x % kWarpThreads] = value;
    if (warp.waiting.size() + 1 == kWarpThreads) ++warp.exchanges;
    Meet(warp.waiting, kWarpThreads);
    return values[lane];
  }

 private:
  // Every fiber's life. It starts one thread after another, for as long as none can be resumed.
  void Work() {
    while (true) {
      if (ended_ == threads_) NextBlock();
      if (!ready_.empty() || started_ == threads_ || blockIdx.y == blocks_.y) {
        idle_.push_back(running_);
        Yield();
        continue;
      }
      const uint32_t nth = started_++;
      threadIdx = {(blockIdx.x + blockIdx.y) % 2 == 0 ? nth : threads_ - 1 - nth, 0, 0};
      kernel_();
      ++ended_;
    }
  }

  void NextBlock() {
    started_ = ended_ = 0;
    if (++blockIdx.x == blocks_.x) blockIdx = {0, blockIdx.y + 1, 0};
  }

  void Meet(std::vector<Fiber*>& waiting, size_t count) {
    const uint3 own = threadIdx;
    waiting.push_back(running_);
    if (waiting.size() == count) {
      ready_.insert(ready_.begin(), waiting.begin(), waiting.end());
      waiting.clear();
    }
    Yield();
    threadIdx = own;
  }

  void Yield() {
    Fiber* const from = running_;
    if (!ready_.empty()) {
      running_ = ready_.front();
      ready_.pop_front();
    } else if (started_ < threads_ && blockIdx.y < blocks_.y) {
      running_ = IdleFiber();
    } else {
      running_ = &caller_;
    }
    from->SwitchTo(*running_);
  }

  Fiber* IdleFiber() {
    if (idle_.empty()) return &fibers_.emplace_back([] { running_grid->Work(); });
    Fiber* const fiber = idle_.back();
    idle_.pop_back();
    return fiber;
  }

  const dim3 blocks_;
  const uint32_t threads_;
  const absl::FunctionRef<void()> kernel_;
  Fiber caller_;
  std::deque<Fiber> fibers_;
  std::vector<Fiber*> idle_;
  Fiber* running_ = nullptr;

  // Of the current block.
  uint32_t started_ = 0;
  uint32_t ended_ = 0;
  std::deque<Fiber*> ready_;
  std::vector<Fiber*> waiting_;
  std::vector<Warp> warps_;
};

}  // namespace

bool RunGrid(dim3 blocks, uint32_t threads, absl::FunctionRef<void()> kernel) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  Grid grid(blocks, threads, kernel);
  running_grid = &grid;
  return grid.Run();
}

void AwaitBlock() { running_grid->AwaitBlock(); }

uint64_t Exchange(uint64_t value, uint32_t lane) { return running_grid->Exchange(value, lane); }

}  // namespace zerod::emulator
