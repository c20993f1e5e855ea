// Shows that each strictness of the runtime's double bites.
#include <gtest/gtest.h>

#include <numeric>
#include <set>
#include <thread>

#include "kernels/reference.h"
#include "tests/cpp/gpu/doubles_fixture.h"

namespace zerod::test {
namespace {

namespace cuda = kernels::cuda;

template <typename Task>
absl::Status Launch(gpu::Stream& stream, std::initializer_list<Task> tasks) {
  return stream.Launch(std::span(tasks));
}

class FakeGpuTest : public DoublesFixture {
 protected:
  GpuUser user_{machine_};
  gpu::Gpu& gpu_ = user_.gpu;
  gpu::Stream& stream_ = *user_.stream;
  const std::unique_ptr<gpu::Stream> side_ = Must(gpu_.NewStream());
  std::vector<int> host_ = std::vector<int>(4, 7);
};
using FakeGpuDeathTest = FakeGpuTest;

TEST_F(FakeGpuTest, AnEventRunsOnlyWhatIsBeforeItInItsStream) {
  const gpu::Event early = Must(stream_.Record());
  ASSERT_OK(stream_.Copy(BytesOf(host_), user_.At(), 4));
  const gpu::Event event = Must(stream_.Record());
  ASSERT_OK(stream_.Copy(BytesOf(host_) + 4, user_.At(), 4));
  ASSERT_OK(side_->Copy(BytesOf(host_) + 8, user_.At(), 4));
  EXPECT_EQ(host_, std::vector({7, 7, 7, 7}));
  EXPECT_TRUE(Must(Comes(event)));
  EXPECT_EQ(host_, std::vector({kGarbage, 7, 7, 7}));
  EXPECT_TRUE(Must(early()));
}

TEST_F(FakeGpuTest, ACopyReadsItsSourceWhenItRuns) {
  ASSERT_OK(stream_.Copy(user_.At(), BytesOf(host_), 4));
  host_[0] = 8;
  EXPECT_EQ(user_.Get(user_.At()), 8);
}

TEST(FakeMachineTest, TheSeedDecidesWhichStreamEndsFirst) {
  const auto first_to_end = [](uint64_t seed) {
    FakeMachine machine(1, GpuUser::kBytes, seed);
    const GpuUser user(machine);
    const gpu::Event events[] = {Must(user.stream->Record()),
                                 Must(user.gpu.Borrow(nullptr)->Record())};
    int turn = 0;
    while (!Must(events[turn % 2]())) ++turn;
    return turn % 2;
  };
  std::set<int> winners;
  for (uint64_t seed = 1; seed <= 20; ++seed) {
    winners.insert(first_to_end(seed));
    EXPECT_EQ(first_to_end(seed), first_to_end(seed));
  }
  EXPECT_EQ(winners.size(), 2);
}

// A value goes up through a reused slot, across on a second stream, and down again.
TEST(FakeMachineTest, EveryRemovedEventWaitIsCaught) {
  const auto passes = [](uint64_t seed, int64_t skipped) {
    FakeMachine machine(1, GpuUser::kBytes, seed);
    const GpuUser user(machine);
    const auto side = Must(user.gpu.NewStream());
    user.process.SkipWait(skipped);
    std::vector<int> slot = {42};
    bool ok = user.stream->Copy(user.At(), BytesOf(slot), 4).ok() && Drains(*user.stream);
    slot[0] = 0;
    ok = ok && side->Copy(user.At(4), user.At(), 4).ok() && Drains(*side);
    ok = ok && user.stream->Copy(BytesOf(slot), user.At(4), 4).ok() && Drains(*user.stream);
    EXPECT_TRUE(!ok || user.process.events_recorded() == 3);
    return ok && slot[0] == 42 && machine.violations().empty();
  };
  for (uint64_t seed = 1; seed <= 10; ++seed) {
    EXPECT_TRUE(passes(seed, 4));
    for (int64_t skipped = 1; skipped <= 3; ++skipped) EXPECT_FALSE(passes(seed, skipped));
  }
}

TEST_F(FakeGpuTest, AllWaitsCanBeRemoved) {
  user_.process.SkipAllWaits();
  ASSERT_OK(stream_.Copy(BytesOf(host_), user_.At(), 4));
  EXPECT_TRUE(Must(Must(stream_.Record())()));
  EXPECT_EQ(host_[0], 7);
}

TEST_F(FakeGpuTest, ConflictingWorkOfTwoStreamsIsARace) {
  ASSERT_OK(stream_.Copy(user_.At(100), user_.At(), 10));
  EXPECT_TRUE(Refused(side_->Zero(user_.At(109), 4), "races with a pending Copy"));
  EXPECT_TRUE(Refused(side_->Zero(user_.At(9), 4), "races"));
  EXPECT_TRUE(Refused(side_->Copy(user_.At(200), user_.At(91), 10), "races"));
  EXPECT_OK(side_->Copy(user_.At(110), user_.At(), 10));
  EXPECT_OK(stream_.Zero(user_.At(100), 10));
  ASSERT_TRUE(Drains(stream_));
  EXPECT_OK(side_->Zero(user_.At(), 110));

  ASSERT_OK(stream_.Copy(BytesOf(host_), user_.At(300), 4));
  EXPECT_TRUE(Refused(side_->Copy(user_.At(400), BytesOf(host_), 4), "races"));
}

TEST_F(FakeGpuTest, RacesAreSeenThroughImports) {
  const GpuUser other(machine_);
  const gpu::Memory alias = Must(other.gpu.Import(Must(gpu_.Export(user_.At()))));
  EXPECT_NE(alias.get(), user_.At());
  ASSERT_OK(stream_.Zero(user_.At(), 4));
  EXPECT_TRUE(Refused(other.stream->Copy(BytesOf(host_), alias.get(), 4), "of process 0"));
  ASSERT_TRUE(Drains(stream_));
  EXPECT_EQ(other.Get(alias.get()), 0);
  EXPECT_EQ(machine_.counters().imports, 1);
}

TEST_F(FakeGpuTest, OneHandleIsOneStream) {
  int theirs = 0;
  for (void* native : {static_cast<void*>(nullptr), static_cast<void*>(&theirs), side_->native()}) {
    EXPECT_OK(gpu_.Borrow(native)->Zero(user_.At(), 4));
    EXPECT_OK(gpu_.Borrow(native)->Zero(user_.At(), 4));
    EXPECT_TRUE(Refused(stream_.Zero(user_.At(), 4), "races"));
    EXPECT_TRUE(Drains(*gpu_.Borrow(native)));
    EXPECT_EQ(gpu_.Borrow(native)->native(), native);
  }
  Must(user_.process.Gpus())[1]->Borrow(side_->native());
  EXPECT_TRUE(Violated("a stream of another GPU"));
}

TEST_F(FakeGpuTest, ThreadsThatWaitBeforeHandingOverAreNotFlagged) {
  user_.Write<float>(user_.At(), {1, 0});
  absl::Mutex turn;
  const auto add = [&](gpu::Stream* stream) {
    for (int i = 0; i < 100; ++i) {
      absl::MutexLock lock(&turn);
      EXPECT_OK(
          Launch<cuda::AccumulateTask>(*stream, {{user_.At(), user_.At<float>(4), nullptr, 1, 1,
                                                  DType::kFloat32, kernels::SumMode::kAdd}}));
      EXPECT_TRUE(Drains(*stream));
    }
  };
  std::thread thread(add, side_.get());
  add(&stream_);
  thread.join();
  EXPECT_EQ(user_.Read<float>(user_.At(4), 1)[0], 200);
}

TEST_F(FakeGpuTest, KernelsGiveTheReferencesBits) {
  constexpr uint32_t kCount = cuda::kTileElements + 3;
  std::vector<float> gradient(kCount);
  std::iota(gradient.begin(), gradient.end(), -100);
  std::vector<float> sum(kCount), master = gradient, momentum(kCount);
  std::vector<uint16_t> model(kCount);
  const float squares = kernels::reference::Accumulate(kernels::SumMode::kStart, DType::kFloat32,
                                                       gradient.data(), 0.5, sum.data(), kCount);
  const kernels::Rule rule =
      kernels::MomentumRule{.gradient = {.sum_factor = 2}, .lr = 0.1, .first_update = true};
  kernels::reference::UpdateBy(rule, {.sum = sum.data(),
                                      .master = master.data(),
                                      .slots = {momentum.data()},
                                      .model_dtype = DType::kBFloat16,
                                      .model = model.data(),
                                      .count = kCount});

  const auto array = [&](size_t index) { return user_.At<float>(index << 16); };
  auto* tiles = user_.At<double>(1 << 20);
  user_.Write(array(0), gradient);
  ASSERT_OK(stream_.Zero(user_.At(2 << 16), kCount * sizeof(float)));
  ASSERT_OK(Launch<cuda::AccumulateTask>(stream_, {{array(0), array(1), tiles, 0.5, kCount,
                                                    DType::kFloat32, kernels::SumMode::kStart}}));
  ASSERT_OK(Launch<cuda::NormTask>(stream_, {{array(1), tiles + 2, kCount}}));
  const cuda::UpdateTask update[] = {{array(1), array(0), {array(2)}, array(3), kCount}};
  ASSERT_OK(stream_.Launch(rule, DType::kBFloat16, update));

  EXPECT_EQ(user_.Read<float>(array(0), kCount), master);
  EXPECT_EQ(user_.Read<float>(array(2), kCount), momentum);
  EXPECT_EQ(user_.Read<uint16_t>(array(3), kCount), model);
  const std::vector<double> sums = user_.Read<double>(tiles, 4);
  EXPECT_EQ(cuda::AddTiles(&sums[0], kCount), squares);
  EXPECT_EQ(cuda::AddTiles(&sums[2], kCount), squares);
  EXPECT_EQ(user_.Get(tiles + 4), kGarbage);
  const FakeCounters counters = machine_.counters();
  EXPECT_EQ(counters.accumulate_launches, 1);
  EXPECT_EQ(counters.norm_launches, 1);
  EXPECT_EQ(counters.update_launches, 1);
  EXPECT_EQ(counters.tasks, 3);
}

TEST_F(FakeGpuTest, TasksMayShareOnlyWhatTheyReadAndAHash) {
  const auto copies = [&](size_t to, size_t from) {
    return Launch<cuda::CopyTask>(
        stream_, {{user_.At(100), user_.At(), 16}, {user_.At(to), user_.At(from), 16}});
  };
  user_.Write<uint64_t>(user_.At(), {5, 0xAA00000006, 0});
  EXPECT_TRUE(Refused(copies(115, 0), "overlap"));
  EXPECT_TRUE(Refused(copies(200, 85), "overlap"));
  EXPECT_TRUE(Refused(stream_.Copy(user_.At(1), user_.At(), 2), "overlap"));
  EXPECT_OK(copies(116, 0));

  auto* hash = user_.At<uint64_t>(16);
  EXPECT_OK(
      Launch<cuda::HashTask>(stream_, {{user_.At(100), hash, 0, 8}, {user_.At(124), hash, 1, 4}}));
  EXPECT_EQ(user_.Read<uint64_t>(hash, 1)[0], cuda::HashWord(5, 0) + cuda::HashWord(6, 1));
  EXPECT_TRUE(Refused(Launch<cuda::HashTask>(stream_, {{user_.At(), hash, 0, 17}}), "overlap"));
}

TEST_F(FakeGpuTest, TasksAreChecked) {
  constexpr uint32_t kElements = cuda::kMaxTaskElements;
  constexpr uint32_t kBytes = cuda::kMaxTaskBytes;
  auto* values = user_.At<float>();
  auto* tiles = user_.At<double>(2 << 20);
  auto* sum = user_.At<float>(2 << 20);
  const auto norm = [&](const float* from, uint32_t count) {
    return Launch<cuda::NormTask>(stream_, {{from, tiles, count}});
  };
  const auto accumulate = [&](uint32_t count, DType dtype) {
    return Launch<cuda::AccumulateTask>(stream_, {{values, sum, nullptr, 1, count, dtype}});
  };
  const auto update = [&](const kernels::Rule& rule, uint32_t count) {
    const cuda::UpdateTask tasks[] = {{sum, values, {}, nullptr, count}};
    return stream_.Launch(rule, DType::kFloat32, tasks);
  };
  EXPECT_OK(norm(values, kElements));
  EXPECT_TRUE(Refused(norm(values, kElements + 1), "limit"));
  EXPECT_TRUE(Refused(accumulate(kElements + 1, DType::kFloat16), "limit"));
  EXPECT_TRUE(Refused(update(kernels::SgdRule{}, kElements + 1), "limit"));
  EXPECT_TRUE(Refused(
      Launch<cuda::CopyTask>(stream_, {{user_.At(2 << 20), user_.At(), kBytes + 1}}), "limit"));
  EXPECT_TRUE(
      Refused(Launch<cuda::HashTask>(stream_, {{user_.At(8), user_.At<uint64_t>(), 0, kBytes + 1}}),
              "limit"));
  EXPECT_TRUE(Refused(accumulate(1, DType::kInt32), "dtype"));
  EXPECT_OK(update(kernels::SgdRule{}, 1));
  EXPECT_TRUE(Refused(update(kernels::AdamRule{}, 1), "null"));
  EXPECT_TRUE(Refused(norm(user_.At<float>(2), 1), "misaligned"));
  EXPECT_TRUE(Refused(norm(user_.At<float>(GpuUser::kBytes - 4), 2), "out of bounds"));

  const gpu::Memory pin = Must(gpu_.Pin({BytesOf(host_), 16}));
  const gpu::Memory far = Must(Must(user_.process.Gpus())[1]->Allocate(4));
  const GpuUser other(machine_);
  EXPECT_TRUE(Refused(norm(reinterpret_cast<float*>(pin.get()), 1), "host memory"));
  EXPECT_TRUE(Refused(norm(reinterpret_cast<float*>(far.get()), 1), "another GPU"));
  EXPECT_TRUE(Refused(norm(other.At<float>(), 1), "another process"));
}

TEST_F(FakeGpuTest, CopiesAreChecked) {
  gpu::Memory far = Must(Must(user_.process.Gpus())[1]->Allocate(4));
  std::byte* const address = far.get();
  EXPECT_TRUE(
      Refused(stream_.Copy(BytesOf(host_), BytesOf(host_) + 4, 4), "both ends on the host"));
  EXPECT_TRUE(Refused(stream_.Copy(BytesOf(host_), address, 4), "no end on the stream's GPU"));
  EXPECT_TRUE(Refused(stream_.Copy(address, user_.At(), 5), "out of bounds"));
  EXPECT_TRUE(Refused(stream_.Copy(address - 1, user_.At(), 1), "out of bounds"));
  EXPECT_TRUE(Refused(stream_.Zero(BytesOf(host_), 4), "host memory"));
  EXPECT_OK(stream_.Copy(address, user_.At(), 4));
  ASSERT_TRUE(Drains(stream_));
  far.reset();
  EXPECT_TRUE(Refused(stream_.Copy(address, user_.At(), 4), "freed"));
}

TEST_F(FakeGpuDeathTest, TheHostCannotTouchDeviceMemory) {
  auto* value = user_.At<volatile int>();
  EXPECT_DEATH(*value = 1, "");
  EXPECT_DEATH(host_[0] = *value, "");
}

TEST_F(FakeGpuTest, AllOfAHugeAllocationIsGarbageUntilZeroed) {
  constexpr size_t kBytes = size_t{4} << 30;
  const gpu::Memory huge = Must(gpu_.Allocate(kBytes));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(huge.get()) % 512, 256);
  EXPECT_EQ(user_.Get(huge.get() + kBytes / 2), kGarbage);
  ASSERT_OK(stream_.Zero(huge.get() + 4, kBytes - 8));
  EXPECT_EQ(user_.Read<int>(huge.get(), 2), std::vector({kGarbage, 0}));
  EXPECT_EQ(user_.Get(huge.get() + kBytes / 2), 0);
  EXPECT_EQ(user_.Read<int>(huge.get() + kBytes - 8, 2), std::vector({0, kGarbage}));
}

TEST_F(FakeGpuTest, ProcessesShareAGpusCapacity) {
  const GpuUser other(machine_, {.visible = {0}});
  gpu::Memory most = Must(other.gpu.Allocate(kGpuBytes - 2 * GpuUser::kBytes - 10));
  EXPECT_FAILS(gpu_.Allocate(11), kResourceExhausted,
               "GPU 0 (Fake) is out of memory: 11 bytes were asked for, and 10 are free");
  EXPECT_OK(gpu_.Allocate(10));
  most.reset();
  EXPECT_EQ(machine_.used_bytes(0), 2 * GpuUser::kBytes);
  EXPECT_EQ(machine_.used_bytes(1), 0);
}

TEST_F(FakeGpuTest, MemoryMustOutliveItsWork) {
  gpu::Memory pin = Must(gpu_.Pin({BytesOf(host_), 16}));
  ASSERT_OK(stream_.Copy(pin.get(), user_.At(), 4));
  pin.reset();
  EXPECT_TRUE(Violated("unpinned memory that a pending Copy refers to"));

  const GpuUser other(machine_);
  gpu::Memory alias = Must(other.gpu.Import(Must(gpu_.Export(user_.At()))));
  ASSERT_OK(other.stream->Zero(alias.get(), 4));
  alias.reset();
  EXPECT_TRUE(Violated("closed memory"));

  ASSERT_OK(stream_.Zero(user_.At(), 4));
  user_.memory.reset();
  EXPECT_TRUE(Violated("freed memory that a pending Zero"));
  EXPECT_TRUE(Drains(stream_));
  EXPECT_EQ(host_[0], 7);
}

TEST_F(FakeGpuTest, AnExportMustOutliveTheImportsOfTheLiving) {
  const GpuUser living(machine_);
  const GpuUser dead(machine_);
  const std::string handle = Must(gpu_.Export(user_.At()));
  const gpu::Memory aliases[] = {Must(living.gpu.Import(handle)), Must(dead.gpu.Import(handle))};
  dead.process.DieSilently();
  user_.memory.reset();
  EXPECT_TRUE(Violated("still imported by process 1"));
  EXPECT_FAILS(living.gpu.Import(handle), kInternal, "invalid handle");
}

TEST_F(FakeGpuTest, OnlyAnotherProcessOnTheSameGpuImports) {
  EXPECT_TRUE(Refused(gpu_.Export(user_.At(256)), "Allocate did not give"));
  const std::string handle = Must(gpu_.Export(user_.At()));
  const GpuUser swapped(machine_, {.visible = {1, 0}});
  gpu::Gpu& same = *Must(swapped.process.Gpus())[1];
  EXPECT_EQ(same.identity().uuid, gpu_.identity().uuid);
  EXPECT_NE(swapped.gpu.identity().uuid, gpu_.identity().uuid);
  EXPECT_OK(same.Import(handle));
  EXPECT_FAILS(swapped.gpu.Import(handle), kInternal, "another GPU");
  EXPECT_FAILS(gpu_.Import(handle), kInternal, "this process");
  EXPECT_FAILS(GpuUser(machine_, {.can_import = false}).gpu.Import(handle), kInternal);

  const GpuUser misled(machine_, {.imports_wrong_memory = true});
  user_.Put(user_.At(), 5);
  EXPECT_EQ(misled.Get(Must(misled.gpu.Import(handle)).get()), kGarbage);
}

TEST_F(FakeGpuTest, PinsBelongToOneProcess) {
  const gpu::Memory pin = Must(gpu_.Pin({BytesOf(host_), 8}));
  EXPECT_TRUE(Refused(Must(user_.process.Gpus())[1]->Pin({pin.get() + 7, 2}), "pinned already"));
  EXPECT_TRUE(Refused(gpu_.Pin({user_.At(), 4}), "no host memory"));
  EXPECT_TRUE(Refused(stream_.Copy(user_.At(), pin.get(), 9), "partly pinned"));
  ASSERT_OK(stream_.Copy(user_.At(), pin.get(), 8));
  EXPECT_EQ(machine_.counters().pageable_copies, 0);

  const GpuUser other(machine_);
  EXPECT_OK(other.gpu.Pin({pin.get(), 8}));
  ASSERT_TRUE(Drains(stream_));
  ASSERT_OK(other.stream->Copy(pin.get(), other.At(), 4));
  ASSERT_TRUE(Drains(*other.stream));
  const FakeCounters counters = machine_.counters();
  EXPECT_EQ(counters.pins, 2);
  EXPECT_EQ(counters.pageable_copies, 1);
  EXPECT_EQ(counters.host_to_device_bytes, 8);
  EXPECT_EQ(counters.device_to_host_bytes, 4);
  EXPECT_FAILS(GpuUser(machine_, {.can_pin = false}).gpu.Pin({pin.get(), 8}), kInternal);
}

TEST_F(FakeGpuTest, ABrokenGpuStaysBrokenInThatProcess) {
  ASSERT_OK(stream_.Zero(user_.At(), 4));
  const gpu::Event event = Must(stream_.Record());
  user_.process.BreakGpu(0);
  EXPECT_FAILS(event(), kInternal, "launch failure");
  EXPECT_FAILS(stream_.Record(), kInternal);
  EXPECT_FAILS(side_->Zero(user_.At(), 4), kInternal);
  EXPECT_FAILS(gpu_.Allocate(1), kInternal);
  EXPECT_FAILS(gpu_.NewStream(), kInternal);
  user_.memory.reset();
  EXPECT_OK(Must(user_.process.Gpus())[1]->Allocate(1));
  EXPECT_TRUE(Drains(*GpuUser(machine_).stream));
}

TEST_F(FakeGpuTest, TheDriverOrNcclCanBeMissing) {
  EXPECT_FAILS(machine_.NewProcess({.has_driver = false}).Gpus(), kFailedPrecondition, "driver");
  EXPECT_FAILS(machine_.NewProcess({.has_nccl = false}).LoadNccl(""), kFailedPrecondition, "NCCL");
  EXPECT_FAILS(FakeMachine(0, 0).NewProcess().Gpus(), kFailedPrecondition, "no GPU");
}

}  // namespace
}  // namespace zerod::test
