// The nccl transport, on the doubles.
#include "absl/synchronization/notification.h"
#include "common/gpu/nccl_link.h"
#include "tests/cpp/end_to_end/gpu_cluster.h"
#include "tests/cpp/scratch_directory.h"

namespace zerod::test {
namespace {

Result TwoSteps(Learner& learner) { return Train(learner, 0, 2); }

class NcclTest : public GpuFixture {
 protected:
  // As if on another host: nobody finds its shm socket.
  static void HideShm(const ScratchDirectory& sockets) {
    std::filesystem::remove_all(sockets / "");
  }
};

TEST_F(NcclTest, TrainsLikeTheCpuTierOnEitherTier) {
  const Result expected = OnCpuTier(TwoSteps);
  for (const Tier tier : {Tier::kGpu, Tier::kCpu}) {
    const LocalCluster cluster(1, DaemonOn(On({1, 2})));
    TrainerOptions options = cluster.Options(Transport::kNccl);
    options.tier = tier;
    Learner learner(options, MixedJob(), &On({0}));
    const uint64_t before = machine_.counters().nccl_bytes;
    EXPECT_TRUE(TwoSteps(learner) == expected);
    EXPECT_GE(machine_.counters().nccl_bytes - before, 2 * 7'000'000U);
    EXPECT_EQ(cluster.Status().jobs(0).trainers(0).transports(0), "nccl");
  }
}

TEST_F(NcclTest, TrainersAndDaemonsLockNcclsWithoutACycle) {
  const auto run = [](const LocalCluster& cluster, Transport transport,
                      std::array<FakeProcess*, 2> processes) {
    std::array<Result, 2> results;
    OnTwoThreads([&](uint32_t rank) {
      Learner learner(OnGpuTier(cluster.Options(transport, rank, 2)), MixedJob(), processes[rank]);
      for (int step = 0; step < 3; ++step) {
        Must(learner.Backward(step + 30 * static_cast<int>(rank)));
        learner.FetchWeights();  // beside the pushes, from another thread
        learner.Finish();
      }
      results[rank] = Train(learner, 0, 0);
    });
    EXPECT_TRUE(results[0] == results[1]);
    return results[0];
  };
  LocalCluster cluster(1, DaemonOn(On({2})));
  cluster.Add(DaemonOn(On({3})));
  EXPECT_TRUE(run(cluster, Transport::kNccl, {&On({0}), &On({1})}) ==
              run(LocalCluster(1), Transport::kShm, {}));
}

TEST_F(NcclTest, OnlyLanesThatCarryChunksGetACommunicatorAndABuffer) {
  const LocalCluster cluster(1, DaemonOn(On({1})));
  Learner learner(OnGpuTier(cluster.Options(Transport::kNccl)), MixedJob(), &On({0}));
  EXPECT_EQ(machine_.counters().nccl_communicators_made, 2);
  const uint64_t daemons_bytes = machine_.used_bytes(1);
  TwoSteps(learner);
  EXPECT_GT(machine_.used_bytes(1), daemons_bytes);
  EXPECT_EQ(machine_.counters().nccl_communicators_made, 4);
}

TEST_F(NcclTest, AFailedTransferIsRepeatedOnANewCommunicator) {
  FakeProcess& daemon = On({1});
  FakeProcess& trainer = On({0});
  const auto run = [&](Learner& learner) {
    learner.Step(0);
    for (FakeProcess* process : {&daemon, &trainer}) {
      process->FailNextNcclOperation();
      learner.Step(1);
      process->FailNextNcclOperation();
      learner.FetchWeights();
    }
    return Train(learner, 2, 1);
  };
  const LocalCluster cluster(1, DaemonOn(daemon));
  Learner learner(OnGpuTier(cluster.Options(Transport::kNccl)), MixedJob(), &trainer);
  const Result result = run(learner);
  EXPECT_EQ(machine_.counters().nccl_communicators_aborted, 8);
  EXPECT_TRUE(result == OnCpuTier(run));
}

TEST_F(NcclTest, AMemberThatDiesSilentlyInATransferIsAbortedAndReplaced) {
  const LocalCluster cluster(1, DaemonOn(On({2})));
  const auto options = [&](uint32_t rank, uint32_t trainers) {
    return OnGpuTier(cluster.Options(Transport::kNccl, rank, trainers));
  };
  std::array<FakeProcess*, 2> processes{&On({0}), &On({1})};
  std::array<std::optional<Learner>, 2> learners;
  OnTwoThreads([&](uint32_t rank) {
    learners[rank].emplace(options(rank, 2), MixedJob(), processes[rank]);
  });
  auto& [survivor, victim] = learners;
  const int64_t made = machine_.counters().nccl_communicators_made;
  processes[1]->DieSilently();
  Must(victim->Backward(0));
  // The daemon has given the victim its GPU's NCCL lock, and the survivor waits for that.
  ASSERT_TRUE(Eventually([&] { return machine_.counters().nccl_communicators_made == made + 2; }));
  Must(survivor->Backward(0));
  victim.reset();
  EXPECT_EQ(survivor->Finish().outcome, Outcome::kVoid);
  survivor->Step(0);
  survivor.reset();

  Learner heir(options(0, 1), MixedJob(), &On({1}));
  const Result expected = OnCpuTier([](Learner& learner) {
    learner.Step(0);
    return Train(learner, 1, 1);
  });
  EXPECT_TRUE(Train(heir, 1, 1) == expected);
}

struct Obstacle {
  std::string name;
  FakeProcessOptions daemon = {{1}};
  FakeProcessOptions trainer = {{0}};
  std::string reason;
};

void PrintTo(const Obstacle& obstacle, std::ostream* out) { *out << obstacle.name; }

class NcclObstacleTest : public NcclTest, public testing::WithParamInterface<Obstacle> {};

TEST_P(NcclObstacleTest, IsAnErrorIfNcclIsForcedAndOtherwiseFallsBackToGrpc) {
  const Obstacle& obstacle = GetParam();
  const ScratchDirectory sockets;
  server::DaemonOptions daemon = DaemonOn(machine_.NewProcess(obstacle.daemon));
  daemon.socket_dir = sockets / "";
  const LocalCluster cluster(1, daemon);
  HideShm(sockets);
  FakeProcess& trainer = machine_.NewProcess(obstacle.trainer);
  TrainerOptions options = cluster.Options(Transport::kNccl);
  options.device = Must(CudaDevice({0, &trainer}));
  options.job = "forced";
  EXPECT_FAILS(Trainer::Attach(options, MixedJob()), kFailedPrecondition, obstacle.reason);

  Learner learner(OnGpuTier(cluster.Options(Transport::kAuto)), MixedJob(), &trainer);
  EXPECT_EQ(learner->admission().shards[0].transport, Transport::kGrpc);
  EXPECT_TRUE(Mentions(learner->TakeFallbacks().at(0), obstacle.reason));
  EXPECT_EQ(learner.Step(0).outcome, Outcome::kApplied);
}

INSTANTIATE_TEST_SUITE_P(
    , NcclObstacleTest,
    testing::Values(Obstacle{.name = "SharedGpu", .daemon = {{0}}, .reason = "same GPU"},
                    Obstacle{.name = "OtherVersion",
                             .daemon = {{1}, "2.27.3"},
                             .reason = "it has NCCL 2.27.3 and the trainer has 2.28.9"},
                    Obstacle{.name = "DaemonHasNone",
                             .daemon = {.visible = {1}, .has_nccl = false},
                             .reason = "NCCL"},
                    Obstacle{.name = "TrainerHasNone",
                             .trainer = {.visible = {0}, .has_nccl = false},
                             .reason = "NCCL"}),
    testing::PrintToStringParamName());

TEST_F(NcclTest, AutoTakesItForAnotherHostUnlessItCannotConnect) {
  const ScratchDirectory sockets;
  server::DaemonOptions daemon = DaemonOn(On({1}));
  daemon.socket_dir = sockets / "";
  const LocalCluster cluster(1, daemon);
  HideShm(sockets);
  FakeProcess& trainer = On({0});
  Learner learner(OnGpuTier(cluster.Options(Transport::kAuto)), MixedJob(), &trainer);
  EXPECT_EQ(learner->admission().shards[0].transport, Transport::kNccl);
  trainer.FailNextNcclOperation();  // the first of the lane for pushes
  EXPECT_TRUE(TwoSteps(learner) == OnCpuTier(TwoSteps));
  EXPECT_TRUE(Mentions(learner->TakeFallbacks().at(0), "no NCCL with daemon"));
}

TEST_F(NcclTest, ALaneAvoidsAGpuThatIsKnownToHaveFailed) {
  FakeProcess& process = On({1, 2});
  const LocalCluster cluster(1, DaemonOn(process));
  TrainerOptions options = cluster.Options(Transport::kNccl);
  options.device = Must(CudaDevice({0, &On({0})}));
  process.BreakGpu(1);  // It is the first member's.
  EXPECT_FAILS(Trainer::Attach(options, MixedJob()), kFailedPrecondition, "GPU 1");
  options.job = "another";
  Learner learner(options, MixedJob(), &On({0}));
  EXPECT_TRUE(TwoSteps(learner) == OnCpuTier(TwoSteps));
}

TEST_F(NcclTest, ItNeedsAGpuAtBothEnds) {
  const LocalCluster cluster(1);
  TrainerOptions options = cluster.Options(Transport::kNccl);
  EXPECT_FAILS(Trainer::Attach(options, MixedJob()), kFailedPrecondition, "trainer on a CUDA GPU");
  options.job = "other";
  options.device = Must(CudaDevice({0, &On({0})}));
  EXPECT_FAILS(Trainer::Attach(options, MixedJob()), kFailedPrecondition, "without --gpu");
}

TEST_F(NcclTest, AnAbortThatWaitsForAHungGpuIsGivenUp) {
  struct Stuck final : gpu::Communicator {
    ~Stuck() override { recovered->WaitForNotification(); }
    absl::Status Send(std::span<const std::byte>, gpu::Stream&) override { return {}; }
    absl::Status Receive(std::span<std::byte>, gpu::Stream&) override { return {}; }
    absl::StatusOr<bool> Poll() override { return true; }
    std::shared_ptr<absl::Notification> recovered;
  };
  struct Library final : gpu::Nccl {
    std::string Version() const override { return ""; }
    std::string HostId() const override { return ""; }
    absl::StatusOr<std::string> NewId() override { return ""; }
    absl::StatusOr<std::unique_ptr<gpu::Communicator>> Connect(gpu::Gpu&, const std::string&,
                                                               int) override {
      auto made = std::make_unique<Stuck>();
      made->recovered = recovered;
      return made;
    }
    std::shared_ptr<absl::Notification> recovered = std::make_shared<absl::Notification>();
  } nccl;
  FakeProcess& process = On({0});
  gpu::Gpu& gpu = *Must(process.Gpus())[0];
  const auto stream = Must(gpu.NewStream());
  gpu::NcclLink link(nccl, gpu, *stream, 0, absl::Milliseconds(10));
  process.HangGpu(0);
  const gpu::NcclLink::Peer peer{[](const absl::Status&) { return absl::OkStatus(); },
                                 [](absl::Duration) { return std::optional(absl::OkStatus()); }};
  EXPECT_FALSE(
      Must(link.Run(Must(gpu::LockNccl(gpu, kPatience)), {.id = "new"}, peer)).failure.ok());
  EXPECT_FAILS(link.stream_failure(), kDeadlineExceeded, "NCCL did not abort");
  EXPECT_FALSE(gpu::LockNccl(gpu, absl::ZeroDuration()).ok());
  nccl.recovered->Notify();
  EXPECT_TRUE(gpu::LockNccl(gpu, kPatience).ok());
}

// Two processes with two links between them, and no agreement on which goes first.
TEST_F(NcclTest, ASwappedIssueOrderHangsWhereTheAgreedOneEnds) {
  constexpr size_t kBytes = 64;
  const std::array<FakeProcess*, 2> processes{&On({0}), &On({1})};
  const auto transfers_end = [&](bool swapped) {
    gpu::Nccl& first = *Must(processes[0]->LoadNccl(""));
    const std::array ids{Must(first.NewId()), Must(first.NewId())};
    std::atomic<int> ended = 0;
    OnTwoThreads([&](uint32_t rank) {
      gpu::Gpu& gpu = *Must(processes[rank]->Gpus())[0];
      gpu::Nccl& nccl = *Must(processes[rank]->LoadNccl(""));
      const gpu::Memory memory = Must(gpu.Allocate(kBytes));
      const auto stream = Must(gpu.NewStream());
      gpu::NcclLink links[2] = {{nccl, gpu, *stream, static_cast<int>(rank)},
                                {nccl, gpu, *stream, static_cast<int>(rank)}};
      const auto run = [&](size_t link, const std::string& id, int patience) {
        bool told = false;
        const auto tell = [&](const absl::Status&) { return told = true, absl::OkStatus(); };
        const auto hear = [&](absl::Duration) -> absl::StatusOr<std::optional<absl::Status>> {
          if (told) return std::optional(absl::OkStatus());
          if (--patience == 0) return Unavailable("given up");
          return std::nullopt;
        };
        return links[link].Run(Must(gpu::LockNccl(gpu, kPatience)),
                               {{memory.get(), kBytes}, rank == 0, id}, {tell, hear});
      };
      for (const size_t link : {0, 1}) Must(Must(run(link, ids[link], -1)).failure);
      const size_t link = swapped ? rank : 0;
      const auto outcome = run(link, "", swapped ? 20 : -1);
      if (outcome.ok() && outcome->failure.ok()) ++ended;
    });
    return ended == 2;
  };
  EXPECT_TRUE(transfers_end(false));
  EXPECT_FALSE(transfers_end(true));
}

}  // namespace
}  // namespace zerod::test
