// The ways between GPUs and the host, on the doubles: peer access, copies in flight, and NUMA
// nodes.
#include <sched.h>

#include <filesystem>
#include <fstream>

#include "common/os/numa.h"
#include "server/cpus.h"
#include "tests/cpp/end_to_end/gpu_cluster.h"
#include "tests/cpp/scratch_directory.h"

namespace zerod::test {
namespace {

using GpuLinksTest = GpuFixture;

TEST_F(GpuLinksTest, ADaemonsGpusReachEachOtherDirectlyWhereThatWorks) {
  const Result expected = OnCpuTier(ThreeSteps);
  const auto bytes_by_host = [&](const FakeProcessOptions& daemon) {
    const uint64_t before = machine_.counters().bytes_between_gpus_by_host;
    const LocalCluster cluster(1, DaemonOn(machine_.NewProcess(daemon)));
    Learner learner(OnGpuTier(cluster.Options(Transport::kShm)), MixedJob(), &On({0}));
    EXPECT_TRUE(ThreeSteps(learner) == expected);
    return machine_.counters().bytes_between_gpus_by_host - before;
  };
  EXPECT_EQ(bytes_by_host({.visible = {0, 1}}), 0U);
  EXPECT_GT(bytes_by_host({.visible = {0, 1}, .has_peer_access = false}), kMiB);
  EXPECT_GT(bytes_by_host({.visible = {0, 1}, .loses_peer_traffic = true}), kMiB);
}

TEST_F(GpuLinksTest, OnlyAPrivateDaemonStartsWithoutAGpuThatHasNoKernels) {
  server::DaemonOptions options = DaemonOn(machine_.NewProcess({.has_kernels = false}));
  options.listen = FreshSocket();
  EXPECT_FAILS(server::Daemon::Start(options), kFailedPrecondition, "kernels");
  options.gpus.skips_unusable = true;
  EXPECT_EQ(LocalCluster(1, options).Status().daemons(0).gpus_size(), 0);
}

TEST_F(GpuLinksTest, MemoryThatCannotBePinnedIsReported) {
  const LocalCluster cluster(1);
  const Learner learner(cluster.Options(Transport::kShm), MixedJob(),
                        &machine_.NewProcess({.can_pin = false}));
  const std::vector<std::string> fallbacks = learner->TakeFallbacks();
  ASSERT_EQ(fallbacks.size(), 1U);
  EXPECT_TRUE(Mentions(fallbacks[0], "no pinned memory"));
}

// Several frames each way, of which most are for chunks that have overflowed.
class CopiesInFlightTest : public GpuFixture, public testing::WithParamInterface<Tier> {};

TEST_P(CopiesInFlightTest, ACopyStartsBeforeTheLastOneHasEnded) {
  const JobSpec spec = SgdJob({{"w", {24, 1 << 18}}, {"odd", {13}}});
  FakeProcess& daemon = On({0});
  FakeProcess& trainer = On({0});
  server::DaemonOptions small = DaemonOn(daemon, 30 * kMiB);
  small.memory_bytes = 200 * kMiB;
  const LocalCluster cluster(1, small);
  TrainerOptions options = cluster.Options(Transport::kShm);
  options.tier = GetParam();
  Learner learner(options, spec, &trainer);
  learner.commit = Ascend();
  const Tensors gradients = Pattern(spec, 1);

  int64_t before = trainer.overlapped_events();
  Must(learner->Push({{learner.Compute(1, gradients[1]), learner.Compute(0, gradients[0])}}));
  EXPECT_GE(trainer.overlapped_events() - before, 4);
  before = trainer.overlapped_events();
  learner.Finish();
  EXPECT_GE(trainer.overlapped_events() - before, 4);

  Tensors expected = Pattern(spec, 0);
  const std::vector<Bytes> weights = learner.Weights();
  for (size_t id = 0; id < expected.size(); ++id) {
    for (size_t i = 0; i < expected[id].size(); ++i) expected[id][i] += gradients[id][i] / 2;
    EXPECT_TRUE(std::ranges::equal(weights[id], std::as_bytes(std::span(expected[id]))));
  }
}

INSTANTIATE_TEST_SUITE_P(, CopiesInFlightTest, testing::Values(Tier::kCpu, Tier::kGpu));

TEST_F(GpuLinksTest, OverflowCrossesTheHostWhileItsNextPartIsCopied) {
  const JobSpec spec = SgdJob({{"w", {24, 1 << 18}}});
  FakeProcess& daemon = On({0});
  server::DaemonOptions roomy = DaemonOn(daemon);
  roomy.gpus.budget_bytes.clear();
  const LocalCluster cluster(1, roomy);
  TrainerOptions options = OnGpuTier(cluster.Options(Transport::kShm));
  options.gpu_allowance_bytes = 15 * kMiB;
  Learner learner(options, spec, &On({0}));
  learner.commit = Ascend();
  ASSERT_TRUE(learner->admission().shards[0].uses_ipc);

  const auto overlaps_in = [&](const std::function<void()>& work) {
    const int64_t before = daemon.overlapped_events();
    work();
    return daemon.overlapped_events() - before;
  };
  EXPECT_GE(overlaps_in([&] { learner.FetchWeights(); }), 4);
  EXPECT_GE(overlaps_in([&] {
              Must(learner->Push({{learner.Compute(0, Floats(24 << 18, 2))}}));
              Must(learner->Seal(2, Ascend()));
            }),
            4);
  Must(learner->AwaitDecision());
  Tensors expected = Pattern(spec, 0);
  for (float& value : expected[0]) value += 1;
  EXPECT_TRUE(learner.Masters() == expected);
}

// A host of two NUMA nodes, with one CPU and one of the doubles' GPUs on each.
class NumaTest : public GpuFixture {
 protected:
  void SetUp() override {
    ASSERT_EQ(sched_getaffinity(0, sizeof(own_), &own_), 0);
    for (int cpu = 0; cpu < CPU_SETSIZE && cpus_.size() < 2; ++cpu) {
      if (CPU_ISSET(cpu, &own_)) cpus_.push_back(cpu);
    }
    if (cpus_.size() < 2) GTEST_SKIP() << "there is one CPU";
    for (const int node : {0, 1}) {
      std::filesystem::create_directories(
          sysfs_ / absl::StrCat("devices/system/node/node", node, "/cpu", cpus_[node]));
    }
    for (const auto& [gpu, node] : {std::pair(0, 0), {1, 1}, {2, -1}}) {
      const std::string device = sysfs_ / absl::StrCat("bus/pci/devices/fa4e:0", gpu, ":00.0");
      std::filesystem::create_directories(device);
      std::ofstream(device + "/numa_node") << node << "\n";
    }
  }

  void TearDown() override {
    sched_setaffinity(0, sizeof(own_), &own_);
    GpuFixture::TearDown();
  }

  server::DaemonOptions Near(std::vector<int> gpus) {
    server::DaemonOptions options = DaemonOn(On(std::move(gpus)));
    options.listen = FreshSocket();
    options.sysfs = sysfs_ / "";
    return options;
  }

  // How many of this process's threads may run on that node's CPU alone.
  int ThreadsOn(int node) const {
    int count = 0;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      cpu_set_t mask;
      if (sched_getaffinity(std::stoi(task.path().filename()), sizeof(mask), &mask) != 0) continue;
      count += CPU_COUNT(&mask) == 1 && CPU_ISSET(cpus_[node], &mask) ? 1 : 0;
    }
    return count;
  }

  const ScratchDirectory sysfs_;
  cpu_set_t own_{};
  std::vector<int> cpus_;
};

TEST_F(NumaTest, CpusAreThoseOfAllTheDevicesNodesOrNoneIfOneIsUnknown) {
  const auto near = [&](const std::vector<std::string>& devices) {
    return CpusNear(sysfs_ / "", devices);
  };
  EXPECT_EQ(near({"fa4e:01:00.0"}), std::vector{cpus_[1]});
  EXPECT_EQ(near({"fa4e:01:00.0", "fa4e:00:00.0"}), cpus_);
  for (const char* unknown : {"fa4e:02:00.0", "fa4e:03:00.0", "", "../devices/fa4e:00:00.0"}) {
    EXPECT_TRUE(near({"fa4e:01:00.0", unknown}).empty()) << unknown;
  }
}

TEST_F(NumaTest, ADaemonStaysOnItsGpusNodeUnlessItIsAskedForMoreThreads) {
  server::DaemonOptions options = Near({1});
  options.threads = 2;
  Must(server::Daemon::Start(options));
  const int before = ThreadsOn(1);
  cpu_set_t mask;
  ASSERT_EQ(sched_getaffinity(0, sizeof(mask), &mask), 0);
  EXPECT_TRUE(CPU_EQUAL(&mask, &own_));

  const auto daemon = Must(server::Daemon::Start(Near({1})));
  EXPECT_GE(ThreadsOn(1) - before, 3);
  EXPECT_EQ(daemon->threads(), 1);
}

TEST_F(NumaTest, ALaneGoesToTheNodeOfItsTrainersGpu) {
  const LocalCluster cluster(1, Near({0, 1}));
  const std::array before{ThreadsOn(0), ThreadsOn(1)};
  const Learner learner(cluster.Options(Transport::kShm), MixedJob(), &On({1}));
  EXPECT_EQ(ThreadsOn(0), before[0]);
  EXPECT_EQ(ThreadsOn(1), before[1] + int{kLanesPerTrainer});
}

TEST(CpusTest, AFewCpusNearTheGpuDoNotConfineTheDaemon) {
  EXPECT_FALSE(server::HasEnoughNearCpus(2, 16));
  EXPECT_TRUE(server::HasEnoughNearCpus(8, 16));
  EXPECT_TRUE(server::HasEnoughNearCpus(32, 128));
}

TEST(CpusTest, TrainersKeepTwoCpusForEachGpuAndTheDaemonAtLeastHalf) {
  EXPECT_EQ(server::ThreadsBeside(16, 0), 16);
  EXPECT_EQ(server::ThreadsBeside(16, 1), 14);
  EXPECT_EQ(server::ThreadsBeside(16, 8), 8);
  EXPECT_EQ(server::ThreadsBeside(1, 1), 1);
}

}  // namespace
}  // namespace zerod::test
