// The nvme tier on both of its queues, against arrays in memory.
#include "server/tiers/nvme_tier.h"

#include <atomic>
#include <cerrno>
#include <cstring>
#include <future>

#include "absl/synchronization/notification.h"
#include "server/tiers/uring_queue.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/scratch_directory.h"
#include "tests/cpp/specs.h"

namespace zerod::test {
namespace {

using server::Access;
using server::ArraySet;
using server::Only;

// A real queue, with faults in front of it.
struct FaultyQueue : io::Queue {
  void Submit(const io::Request& request, std::function<void(int64_t)> done) override {
    const int64_t number = (request.write ? writes : reads)++;
    if (number == (request.write ? failing_write : failing_read)) {
      return real->Submit(request, [done](int64_t) { done(-EIO); });
    }
    if (stuck != nullptr) {
      return real->Submit(request, [done, until = stuck](int64_t result) {
        until->WaitForNotificationWithTimeout(absl::Seconds(30));
        done(result);
      });
    }
    const bool is_least = request.bytes.size() == io::kAlignmentBytes;
    if (!halting || (is_least ? number % 16 != 0 : number % 3 == 0))
      return real->Submit(request, std::move(done));
    // What a short write has not moved must be moved again, so it really is left out.
    io::Request part = request;
    part.bytes =
        request.bytes.first(request.bytes.size() / 2 / io::kAlignmentBytes * io::kAlignmentBytes);
    real->Submit(part, [done](int64_t result) { done(result == 0 ? -EINTR : result); });
  }

  std::unique_ptr<io::Queue> real;
  std::atomic<int64_t> reads = 0;
  std::atomic<int64_t> writes = 0;
  int64_t failing_read = -1;
  int64_t failing_write = -1;
  bool halting = false;
  absl::Notification* stuck = nullptr;
};

constexpr size_t kBatches = 24;
constexpr size_t kBuffers = 16;
constexpr uint64_t kSpareBytes = 300'000;  // enough for some of the sums
const ArraySet kAll = ArraySet().set();

class NvmeTierTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    auto queue = std::make_unique<FaultyQueue>();
    queue_ = queue.get();
    absl::StatusOr<std::unique_ptr<io::Queue>> real = io::MakeThreadQueue(4);
    if (GetParam() == "io_uring") real = server::MakeUringQueue();
    if (!real.ok()) GTEST_SKIP() << "this machine has no io_uring: " << real.status();
    queue->real = *std::move(real);
    disks_ = Must(
        server::Disks::Open({scratch_ / "a", scratch_ / "b", scratch_ / "c"}, std::move(queue)));
    Dice dice(1);
    for (ArrayBytes& batch : sizes_) {
      for (uint32_t& bytes : batch) bytes = dice.OneIn(6) ? 0 : 64 * dice.Between(1, 600);
    }
  }

  void Start(absl::Duration stall_timeout = absl::Seconds(30)) {
    tier_ =
        Must(MakeNvmeTier(sizes_, budget_, *disks_,
                          {kBuffers, [this](const absl::Status&) { ++failures_; }, stall_timeout}));
  }

  // Every byte of a block has the value that `model_` has for it. A write gives it the next.
  absl::Status Touch(const Access& access) {
    ZEROD_ASSIGN_OR_RETURN(const server::Tier::Loan loan, tier_->Acquire(access));
    for (ArrayId array = 0; array < kMaxArrays; ++array) {
      const size_t size = sizes_[access.batch][array];
      if (size == 0) continue;
      char& value = model_[access.batch][array];
      if (access.read[array] &&
          std::memcmp(loan.blocks[array], std::string(size, value).data(), size) != 0) {
        return Fail(absl::StatusCode::kInternal, "batch ", access.batch, ", array ", array,
                    " is wrong");
      }
      if (access.written[array]) std::memset(loan.blocks[array], ++value, size);
    }
    return absl::OkStatus();
  }

  // On two threads, as an update is.
  absl::Status Pass(ArraySet read, ArraySet written) {
    std::vector<Access> pass;
    pass.reserve(kBatches);
    for (size_t batch = 0; batch < kBatches; ++batch) pass.push_back({batch, read, written, true});
    tier_->BeginPass(pass);
    std::atomic<size_t> next = 0;
    const auto work = [&] {
      for (size_t batch = 0; (batch = next++) < kBatches;)
        ZEROD_RETURN_IF_ERROR(Touch(pass[batch]));
      return absl::OkStatus();
    };
    std::future<absl::Status> other = std::async(std::launch::async, work);
    absl::Status status = work();
    status.Update(other.get());
    return status;
  }

  // Three users of their own batches, while others claim the spare memory and let go of it.
  void Churn() {
    for (uint64_t round = 0; round < 6; ++round) {
      std::vector<std::future<void>> users;
      users.reserve(3);
      for (uint64_t user = 0; user < 3; ++user) {
        users.push_back(std::async(std::launch::async, [=, this] {
          Dice dice(10 * round + user);
          for (int i = 0; i < 40; ++i) {
            const size_t batch = 3 * dice.Between(0, kBatches / 3 - 1) + user;
            Must(Touch({batch, ArraySet(dice.Between(0, 31)), ArraySet(dice.Between(0, 31))}));
          }
        }));
      }
      EXPECT_OK(
          budget_.Reserve(budget_.limit_bytes() - round * kSpareBytes / 6, absl::Seconds(30)));
      for (std::future<void>& user : users) user.get();
      ASSERT_OK(Pass(kAll, round % 2 == 0 ? kAll : ~Only(kSum)));
    }
    EXPECT_OK(Pass(kAll, {}));
  }

  ScratchDirectory scratch_;
  server::MemoryBudget budget_{HeadroomBytes(0) + kSpareBytes};
  absl::Notification disk_recovers_;
  FaultyQueue* queue_ = nullptr;
  std::unique_ptr<server::Disks> disks_;
  std::vector<ArrayBytes> sizes_{kBatches};
  std::array<std::array<char, kMaxArrays>, kBatches> model_{};
  std::atomic<int> failures_ = 0;
  std::unique_ptr<server::Tier> tier_;
};

TEST_P(NvmeTierTest, KeepsEveryBlockWhileItsMemoryComesAndGoes) {
  Start();
  Churn();
  EXPECT_GT(queue_->reads, 500);
}

TEST_P(NvmeTierTest, CompletesShortAndInterruptedTransfers) {
  queue_->halting = true;
  Start();
  Churn();
}

TEST_P(NvmeTierTest, ReadsRunAheadOfAPass) {
  Start();
  ASSERT_OK(Pass({}, kAll));
  ASSERT_OK(Pass(kAll, {}));
  const int64_t before = queue_->reads;
  std::vector<Access> pass;
  pass.reserve(kBatches);
  for (size_t batch = 0; batch < kBatches; ++batch) pass.push_back({batch, kAll, {}, true});
  tier_->BeginPass(pass);
  EXPECT_GE(queue_->reads - before, 4);
}

TEST_P(NvmeTierTest, WhatIsCachedNeverTouchesTheDisk) {
  server::MemoryBudget plenty(uint64_t{1} << 30);
  tier_ = Must(MakeNvmeTier(sizes_, plenty, *disks_, {kBuffers}));
  const ArraySet cached = Only(kSum) | Only(kWeights);
  for (int round = 0; round < 2; ++round) EXPECT_OK(Pass(cached, cached));
  EXPECT_EQ(queue_->reads + queue_->writes, 0);
  tier_.reset();
}

TEST_P(NvmeTierTest, AnErrorLosesTheStateAndNoWrongValueIsServed) {
  for (int64_t* failing : {&queue_->failing_read, &queue_->failing_write}) {
    for (const int64_t after : {0, 7, 50, 120}) {
      tier_.reset();
      queue_->reads = queue_->writes = failures_ = 0;
      queue_->failing_read = queue_->failing_write = -1;
      *failing = after;
      model_ = {};
      Start();
      absl::Status status;
      for (int round = 0; round < 6 && status.ok(); ++round) status = Pass(kAll, kAll);
      EXPECT_FAILS(status, kDataLoss, ".state: Input/output error");
      EXPECT_FAILS(tier_->Acquire({0, kAll}), kDataLoss);
      EXPECT_EQ(failures_, 1);
    }
  }
}

TEST_P(NvmeTierTest, ADiskThatHangsIsGivenUp) {
  queue_->stuck = &disk_recovers_;
  Start(absl::Milliseconds(100));
  EXPECT_FAILS(Pass(kAll, kAll), kDataLoss, "no answer within 100ms");
  disk_recovers_.Notify();
}

INSTANTIATE_TEST_SUITE_P(Queues, NvmeTierTest, testing::Values("io_uring", "threads"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace zerod::test
