// Shows that each strictness of NCCL's double bites.
#include <gtest/gtest.h>

#include <thread>

#include "common/gpu/nccl.h"
#include "tests/cpp/gpu/doubles_fixture.h"

namespace zerod::test {
namespace {

using End = std::unique_ptr<gpu::Communicator>;

gpu::Nccl& NcclOf(const GpuUser& user) { return *Must(user.process.LoadNccl("")); }

absl::StatusOr<bool> PollUntilReady(const End& end) {
  return Comes([&] { return end->Poll(); });
}

struct Pair {
  Pair(const GpuUser& first_user, const GpuUser& second_user)
      : id(Must(NcclOf(first_user).NewId())),
        first(Must(NcclOf(first_user).Connect(first_user.gpu, id, 0))),
        second(Must(NcclOf(second_user).Connect(second_user.gpu, id, 1))) {}

  std::string id;
  End first;
  End second;
};

Pair Connected(const GpuUser& first, const GpuUser& second) {
  Pair pair(first, second);
  EXPECT_TRUE(Must(PollUntilReady(pair.first)) && Must(PollUntilReady(pair.second)));
  return pair;
}

void Send(const End& end, std::byte* from, gpu::Stream& stream, size_t bytes = 4) {
  Must(end->Send({from, bytes}, stream));
  EXPECT_TRUE(Must(PollUntilReady(end)));
}

void Receive(const End& end, std::byte* to, gpu::Stream& stream) {
  Must(end->Receive({to, 4}, stream));
  EXPECT_TRUE(Must(PollUntilReady(end)));
}

class FakeNcclTest : public DoublesFixture {
 protected:
  FakeNcclTest() {
    a_.Put(a_.At(), 42);
    b_.Put(b_.At(), 0);
  }

  GpuUser a_{machine_, {.visible = {0}}};
  GpuUser b_{machine_, {.visible = {1}}};
  Pair pair_ = Connected(a_, b_);
};

TEST_F(FakeNcclTest, AnOperationBlocksItsStreamUntilItIsMatched) {
  ASSERT_OK(a_.stream->Copy(a_.At(4), a_.At(), 4));
  Send(pair_.first, a_.At(4), *a_.stream);
  Receive(pair_.second, b_.At(), *b_.stream);
  EXPECT_EQ(b_.Get(b_.At()), 42);

  Send(pair_.second, b_.At(), *b_.stream);
  EXPECT_FALSE(Drains(*b_.stream));
  ASSERT_OK(pair_.first->Receive({a_.At(8), 4}, *a_.stream));
  EXPECT_FALSE(Drains(*b_.stream));
  ASSERT_TRUE(Must(PollUntilReady(pair_.first)));
  EXPECT_TRUE(Drains(*b_.stream));
  EXPECT_EQ(a_.Get(a_.At(8)), 42);
  EXPECT_EQ(machine_.counters().nccl_bytes, 8);
  EXPECT_EQ(machine_.counters().overlapping_nccl_operations, 0);
}

TEST_F(FakeNcclTest, TwoSendsNeverMatch) {
  Send(pair_.first, a_.At(), *a_.stream);
  Send(pair_.second, b_.At(), *b_.stream);
  EXPECT_FALSE(Drains(*a_.stream));
}

TEST(FakeMachineTest, ASwappedIssueOrderHangs) {
  const auto ends = [](uint64_t seed, bool swapped) {
    FakeMachine machine(2, GpuUser::kBytes, seed);
    const GpuUser a(machine, {.visible = {0}});
    const GpuUser b(machine, {.visible = {1}});
    const auto a_side = Must(a.gpu.NewStream());
    const auto b_side = Must(b.gpu.NewStream());
    const Pair x = Connected(a, b);
    const Pair y = Connected(a, b);
    Send(x.first, a.At(), *a.stream);
    Send(y.first, a.At(), *a_side);
    Receive(swapped ? y.second : x.second, b.At(), *b.stream);
    Receive(swapped ? x.second : y.second, b.At(4), *b_side);
    EXPECT_EQ(machine.counters().overlapping_nccl_operations, 2);
    return Drains(*b_side) + Drains(*b.stream) + Drains(*a_side) + Drains(*a.stream);
  };
  for (uint64_t seed = 1; seed <= 5; ++seed) {
    EXPECT_EQ(ends(seed, false), 4);
    EXPECT_EQ(ends(seed, true), 0);
  }
}

TEST_F(FakeNcclTest, AnOperationWaitsForThePeersEarlierOnes) {
  const GpuUser c(machine_, {.visible = {2}});
  const Pair other = Connected(c, a_);
  c.Put(c.At(), 9);
  Receive(other.second, a_.At(), *a_.stream);
  Send(pair_.first, a_.At(), *a_.stream);
  Receive(pair_.second, b_.At(), *b_.stream);
  EXPECT_FALSE(Drains(*b_.stream));
  Send(other.first, c.At(), *c.stream);
  EXPECT_EQ(b_.Get(b_.At()), 9);
}

TEST_F(FakeNcclTest, AnEventRecordedBeforePollIsTrueGivesWrongData) {
  Send(pair_.first, a_.At(), *a_.stream);
  ASSERT_OK(pair_.second->Receive({b_.At(), 4}, *b_.stream));
  const gpu::Event early = Must(b_.stream->Record());
  std::vector<int> seen = {7};
  EXPECT_TRUE(Refused(b_.stream->Copy(BytesOf(seen), b_.At(), 4), "races with a pending Receive"));
  ASSERT_TRUE(Must(PollUntilReady(pair_.second)));

  // The event says that the value has come. It has not, and whoever reads it now is caught.
  EXPECT_TRUE(Must(Comes(early)));
  EXPECT_EQ(machine_.counters().nccl_bytes, 0);
  EXPECT_TRUE(Refused(b_.gpu.Borrow(nullptr)->Copy(BytesOf(seen), b_.At(), 4), "races"));
  pair_.second.reset();
  EXPECT_EQ(b_.Get(b_.At()), kGarbage);
}

TEST_F(FakeNcclTest, OnlyPollMayBeCalledWhileInProgress) {
  const Pair fresh(a_, b_);
  EXPECT_FALSE(Must(fresh.first->Poll()));
  EXPECT_TRUE(Refused(fresh.first->Send({a_.At(), 4}, *a_.stream), "before Poll gave true"));
  ASSERT_OK(pair_.first->Send({a_.At(), 4}, *a_.stream));
  EXPECT_FALSE(Must(pair_.first->Poll()));
  EXPECT_TRUE(Refused(pair_.first->Receive({a_.At(4), 4}, *a_.stream), "before Poll gave true"));
}

TEST_F(FakeNcclTest, CreationNeedsBothRanksAndAFreshId) {
  const std::string id = Must(NcclOf(a_).NewId());
  const End first = Must(NcclOf(a_).Connect(a_.gpu, id, 0));
  EXPECT_FALSE(Must(PollUntilReady(first)));
  EXPECT_TRUE(Refused(NcclOf(b_).Connect(b_.gpu, id, 2), "rank"));
  EXPECT_TRUE(Refused(NcclOf(b_).Connect(a_.gpu, id, 1), "another process"));
  EXPECT_FAILS(NcclOf(b_).Connect(b_.gpu, id.substr(1), 1), kInvalidArgument);
  End second = Must(NcclOf(b_).Connect(b_.gpu, id, 1));
  EXPECT_TRUE(Must(PollUntilReady(first)));
  second.reset();
  EXPECT_TRUE(Refused(NcclOf(b_).Connect(b_.gpu, id, 1), "used already"));
}

TEST_F(FakeNcclTest, ASharedGpuOrAnotherVersionIsRefused) {
  const auto refused = [&](const FakeProcessOptions& options, const std::string& why) {
    const Pair pair(a_, GpuUser(machine_, options));
    EXPECT_FAILS(PollUntilReady(pair.first), kFailedPrecondition, why);
    EXPECT_FAILS(PollUntilReady(pair.second), kFailedPrecondition, why);
  };
  refused({.visible = {0}}, "Duplicate GPU detected");
  refused({.visible = {1}, .nccl_version = "2.28.7"}, "Mismatched NCCL version detected");
  Connected(a_, GpuUser(machine_, {.visible = {0}, .nccl_host_id = "other"}));
}

TEST_F(FakeNcclTest, SizesMustBeEqual) {
  Send(pair_.first, a_.At(), *a_.stream, 8);
  Receive(pair_.second, b_.At(), *b_.stream);
  EXPECT_FALSE(Drains(*b_.stream));
  EXPECT_TRUE(Refused(pair_.second->Poll(), "a Send of 8 bytes met a Receive of 4"));
}

TEST_F(FakeNcclTest, BuffersAndStreamsMustBeOfThatGpu) {
  std::vector<int> host = {1};
  EXPECT_TRUE(Refused(pair_.first->Send({BytesOf(host), 4}, *a_.stream), "host memory"));
  EXPECT_TRUE(Refused(pair_.first->Send({b_.At(), 4}, *a_.stream), "another process"));
  EXPECT_TRUE(Refused(pair_.first->Send({a_.At(), 4}, *b_.stream), "a stream of another GPU"));
  ASSERT_OK(pair_.second->Receive({b_.At(), 4}, *b_.stream));
  b_.memory.reset();
  EXPECT_TRUE(Violated("freed memory that a pending Receive refers to"));
}

TEST_F(FakeNcclTest, AbortUnblocksOnlyItsOwnStreamAndLeavesGarbage) {
  Send(pair_.first, a_.At(), *a_.stream);
  Receive(pair_.second, b_.At(), *b_.stream);
  pair_.second.reset();
  EXPECT_EQ(b_.Get(b_.At()), kGarbage);
  EXPECT_FALSE(Drains(*a_.stream));
  EXPECT_TRUE(Must(pair_.first->Poll()));
  pair_.first.reset();

  const Pair rebuilt = Connected(a_, b_);
  Send(rebuilt.first, a_.At(), *a_.stream);
  Receive(rebuilt.second, b_.At(), *b_.stream);
  EXPECT_EQ(b_.Get(b_.At()), 42);
  EXPECT_EQ(machine_.counters().nccl_communicators_made, 4);
  EXPECT_EQ(machine_.counters().nccl_communicators_aborted, 2);
}

TEST_F(FakeNcclTest, APeerDiesSilently) {
  Send(pair_.first, a_.At(), *a_.stream);
  a_.process.DieSilently();
  Receive(pair_.second, b_.At(), *b_.stream);
  EXPECT_FALSE(Drains(*b_.stream));
  EXPECT_TRUE(Must(pair_.second->Poll()));
  EXPECT_FALSE(Must(PollUntilReady(Pair(b_, a_).first)));
}

TEST_F(FakeNcclTest, AnErrorShowsAtOneEndOnly) {
  a_.process.FailNextNcclOperation();
  ASSERT_OK(pair_.first->Send({a_.At(), 4}, *a_.stream));
  Receive(pair_.second, b_.At(), *b_.stream);
  EXPECT_FAILS(PollUntilReady(pair_.first), kUnavailable, "NCCL");
  EXPECT_TRUE(Refused(pair_.first->Send({a_.At(), 4}, *a_.stream), "after an error"));
  EXPECT_FALSE(Drains(*b_.stream));
  EXPECT_TRUE(Must(pair_.second->Poll()));
}

TEST_F(FakeNcclTest, ABrokenGpuLeavesItsPeerWaiting) {
  Send(pair_.first, a_.At(), *a_.stream);
  Receive(pair_.second, b_.At(), *b_.stream);
  a_.process.BreakGpu(0);
  EXPECT_FAILS(pair_.first->Poll(), kInternal);
  EXPECT_FALSE(Drains(*b_.stream));
}

TEST_F(FakeNcclTest, TwoThreadsInsideForOneGpuAreCounted) {
  const Pair other = Connected(a_, b_);
  const auto poll = [&](gpu::Communicator* end) {
    for (int i = 0; i < 1'000'000 && machine_.counters().overlapping_nccl_operations == 0; ++i) {
      EXPECT_OK(end->Poll());
    }
  };
  std::thread thread(poll, other.first.get());
  poll(pair_.first.get());
  thread.join();
  EXPECT_GT(machine_.counters().overlapping_nccl_operations, 0);
}

}  // namespace
}  // namespace zerod::test
