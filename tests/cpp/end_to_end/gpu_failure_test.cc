// GPUs that break or hang, on the doubles.
#include "absl/strings/match.h"
#include "common/gpu/release.h"
#include "server/tiers/gpu_tier.h"
#include "tests/cpp/end_to_end/gpu_cluster.h"
#include "tests/cpp/scratch_directory.h"

namespace zerod::test {
namespace {

using GpuFailureTest = GpuFixture;

// Work on a GPU is only queued, so any of a step's calls may be the first to hear of a failure.
absl::Status TryStep(Learner& learner) {
  ZEROD_RETURN_IF_ERROR(learner.Backward(0));
  ZEROD_RETURN_IF_ERROR(learner->Seal(2, MixedCommit()));
  return learner->AwaitDecision().status();
}

TEST_F(GpuFailureTest, AFailedGpuEndsItsJobAndNoOther) {
  FakeProcess& process = On({0});
  const LocalCluster cluster(1, DaemonOn(process));
  TrainerOptions options = cluster.Options(Transport::kShm);
  Learner learner(OnGpuTier(options), MixedJob(), &On({0}));
  options.job = "on the cpu tier";
  Learner bystander(options, MixedJob());
  process.BreakGpu(0);
  EXPECT_FAILS(TryStep(learner), kDataLoss, "GPU 0");
  EXPECT_EQ(bystander.Step(0).outcome, Outcome::kApplied);
}

TEST_F(GpuFailureTest, AJobRollsBackOntoTheGpusThatAreLeftAndThenIntoMainMemory) {
  const ScratchDirectory scratch;
  FakeProcess& process = On({0, 1});
  server::DaemonOptions daemon = DaemonOn(process);
  daemon.checkpoint_roots = {scratch / "saved"};
  const LocalCluster cluster(1, daemon);
  Learner learner(OnGpuTier(cluster.Options(Transport::kShm)), MixedJob());
  const Result expected = OnCpuTier([](Learner& plain) {
    plain.Step(0);
    return Train(plain, 1, 2);
  });
  learner.Step(0);
  ASSERT_TRUE(Must(Must(learner->StartSave({.directory = scratch / "saved"}))->Wait(30)));
  for (const int gpu : {0, 1}) {
    process.BreakGpu(gpu);
    EXPECT_FALSE(TryStep(learner).ok());
    ASSERT_TRUE(Eventually([&] { return learner->MayRejoin(); }));
    ASSERT_OK(learner->Rejoin());
    EXPECT_EQ(learner->admission().tier, gpu == 0 ? Tier::kGpu : Tier::kCpu);
    EXPECT_TRUE(Train(learner, 1, 2) == expected);
    const v1::DaemonStatus status = cluster.Status().daemons(0);
    EXPECT_TRUE(status.gpus(0).has_failed());
    EXPECT_EQ(status.gpus(1).has_failed(), gpu == 1);
  }
}

TEST_F(GpuFailureTest, ARollbackOutlastsAGpuThatFailedWhileIdle) {
  const ScratchDirectory scratch;
  const auto saving = [&](FakeProcess& process) {
    server::DaemonOptions daemon = DaemonOn(process);
    daemon.checkpoint_roots = {scratch / "saved"};
    return daemon;
  };
  FakeProcess& busy = On({0});
  FakeProcess& idle = On({1});
  LocalCluster cluster(1, saving(busy));
  Learner learner(OnGpuTier(cluster.Options(Transport::kShm)), MixedJob());
  ASSERT_TRUE(Must(Must(learner->StartSave({.directory = scratch / "saved"}))->Wait(30)));
  cluster.Add(saving(idle));
  busy.BreakGpu(0);
  idle.BreakGpu(0);
  EXPECT_FALSE(TryStep(learner).ok());
  ASSERT_TRUE(Eventually([&] { return learner->MayRejoin(); }));
  EXPECT_FALSE(cluster.Status().daemons(1).gpus(0).has_failed());
  ASSERT_OK(learner->Rejoin());
  EXPECT_TRUE(cluster.Status().daemons(1).gpus(0).has_failed());
  EXPECT_EQ(learner->admission().tier, Tier::kCpu);
  EXPECT_TRUE(Train(learner, 0, 2) == OnCpuTier([](Learner& plain) { return Train(plain, 0, 2); }));
}

TEST_F(GpuFailureTest, AGpuThatFailedWhileIdleRefusesOnlyOneJob) {
  FakeProcess& process = On({0, 1});
  const LocalCluster cluster(1, DaemonOn(process));
  const TrainerOptions options = OnGpuTier(cluster.Options(Transport::kShm));
  process.BreakGpu(1);
  const absl::Status refusal = Trainer::Attach(options, MixedJob()).status();
  EXPECT_FAILS(refusal, kUnavailable, "GPU 1");
  EXPECT_TRUE(absl::StartsWith(refusal.message(), "daemon ")) << refusal;
  // The trainer's own context on that GPU is sound.
  Learner learner(options, MixedJob(), &On({1}));
  EXPECT_EQ(learner->admission().tier, Tier::kGpu);
  EXPECT_TRUE(Mentions(learner->TakeFallbacks().at(0), "has failed in that daemon"));
  EXPECT_TRUE(ThreeSteps(learner) == OnCpuTier(ThreeSteps));
}

TEST_F(GpuFailureTest, AGpuHasFailedOnlyIfItHangsOrStaysBroken) {
  FakeProcess& process = On({0, 1});
  server::Card broken(*Must(process.Gpus())[0], kGpuBytes);
  server::Card hung(*Must(process.Gpus())[1], kGpuBytes);
  process.BreakGpu(0);
  for (server::Card* card : {&broken, &hung}) {
    EXPECT_FAILS(card->Note(absl::InternalError("a copy failed")), kInternal, "a copy failed");
  }
  EXPECT_TRUE(broken.has_failed);
  EXPECT_FALSE(hung.has_failed);
  EXPECT_FAILS(hung.Note(absl::DeadlineExceededError("no answer")), kDeadlineExceeded);
  EXPECT_TRUE(hung.has_failed);
}

TEST_F(GpuFailureTest, ATierAwaitsAGpuThatHangsOnceAndFreesNothingThere) {
  FakeMachine machine(2, kGpuBytes);  // The fixture's must end with no memory in use.
  FakeProcess& process = machine.NewProcess();
  const auto gpus = Must(server::Gpus::Open({.devices = {"0", "1"}, .runtime = &process}));
  auto tier = Must(server::GpuTier::Create(
      {{.bytes = {4096}, .gpu = 1, .chunks = 1}, {.bytes = {4096}, .gpu = 2, .chunks = 1}}, nullptr,
      *gpus, [](const absl::Status&) {}, nullptr));
  const uint64_t used_bytes = machine.used_bytes(0);
  const int64_t events = process.events_recorded();
  process.HangGpu(0);
  tier.reset();
  EXPECT_EQ(process.events_recorded() - events, 3);  // the one that finds it out, and the other's
  EXPECT_EQ(machine.violations(), std::vector<std::string>());
  EXPECT_EQ(machine.used_bytes(0), used_bytes);
  EXPECT_EQ(machine.used_bytes(1), 0U);
}

// Threads stay stuck in it.
FakeMachine& LastingMachine(int gpus, uint64_t bytes_each) {
  const auto machine = std::make_shared<FakeMachine>(gpus, bytes_each);
  gpu::Abandon(machine);
  return *machine;
}

constexpr absl::Duration kShortWait = absl::Seconds(1);

TEST_F(GpuFailureTest, ATierGivesUpAReleaseThatAStuckStreamBlocks) {
  for (const bool is_retired : {false, true}) {
    FakeMachine& machine = LastingMachine(1, kGpuBytes);
    FakeProcess& process = machine.NewProcess();
    const auto gpus = Must(
        server::Gpus::Open({.devices = {"0"}, .runtime = &process, .release_timeout = kShortWait}));
    auto tier = Must(server::GpuTier::Create(
        {{.bytes = {4096}, .gpu = 1, .chunks = 1}}, nullptr, *gpus, [](const absl::Status&) {},
        nullptr));
    process.HangOneStream(0);
    EXPECT_FALSE(gpus->cards()[0].Hangs());
    is_retired ? tier->Retire(0) : tier.reset();
    EXPECT_EQ(gpus->Failed(), std::vector<uint32_t>{0});
  }
}

TEST_F(GpuFailureTest, AnAbortThatDoesNotEndWithItsLaneFailsTheGpu) {
  FakeMachine& machine = LastingMachine(2, kGpuBytes);
  FakeProcess& process = machine.NewProcess({{0}});
  server::DaemonOptions daemon = DaemonOn(process);
  daemon.gpus.release_timeout = kShortWait;
  const LocalCluster cluster(1, daemon);
  {
    // Only one of its lanes has a communicator.
    const Learner learner(cluster.Options(Transport::kNccl), MixedJob(),
                          &machine.NewProcess({{1}}));
    process.HangAborts(0);
  }
  EXPECT_TRUE(Eventually([&] { return cluster.Status().daemons(0).gpus(0).has_failed(); }));
  EXPECT_GT(machine.used_bytes(0), 0U);  // NCCL may still write to the buffer
}

struct HangingPath {
  std::string name;
  Tier tier;
  Transport transport;
  bool cuda_ipc = true;
};

void PrintTo(const HangingPath& path, std::ostream* out) { *out << path.name; }

// What is abandoned stays in use, so these have a machine of their own.
class GpuHangTest : public GpuFixture, public testing::WithParamInterface<HangingPath> {
 protected:
  void TearDown() override { EXPECT_EQ(own_.violations(), std::vector<std::string>()); }

  static TrainerOptions Options(const LocalCluster& cluster) {
    TrainerOptions options = cluster.Options(GetParam().transport);
    options.tier = GetParam().tier;
    options.cuda_ipc = GetParam().cuda_ipc;
    return options;
  }

  FakeProcess& NewTrainer() {
    return own_.NewProcess({{GetParam().transport == Transport::kNccl ? 1 : 0}});
  }

  FakeMachine& own_ = LastingMachine(2, kGpuBytes);
  FakeProcess& daemon_ = own_.NewProcess({{0}});
};

TEST_P(GpuHangTest, ADaemonGivesItsGpuUpFreesNothingThereAndServesOn) {
  const LocalCluster cluster(1, DaemonOn(daemon_));
  {
    Learner learner(Options(cluster), MixedJob(), &NewTrainer());
    learner.Step(0);
    daemon_.HangGpu(0);
    EXPECT_FALSE(TryStep(learner).ok());
  }
  EXPECT_TRUE(Eventually([&] { return cluster.Status().daemons(0).gpus(0).has_failed(); }));
  TrainerOptions options = OnGpuTier(cluster.Options(Transport::kShm));
  options.job = "another";
  Learner next(options, MixedJob());
  EXPECT_TRUE(ThreeSteps(next) == OnCpuTier(ThreeSteps));
}

TEST_P(GpuHangTest, ATrainerIsToldLeavesWithoutFreeingAndTheJobStays) {
  const LocalCluster cluster(1, DaemonOn(daemon_));
  FakeProcess& process = NewTrainer();
  auto learner = std::make_shared<Learner>(Options(cluster), MixedJob(), &process);
  learner->Step(0);
  process.HangGpu(0);
  EXPECT_FAILS(TryStep(*learner), kDeadlineExceeded, "the GPU did not finish");
  EXPECT_FALSE((*learner)->MayRejoin());
  EXPECT_FALSE((*learner)->Leave().ok());
  gpu::Abandon(learner);  // for the sake of its own tensors
  ASSERT_TRUE(Eventually([&] { return cluster.Status().jobs(0).trainers().empty(); }));
  TrainerOptions options = cluster.Options(Transport::kShm);
  options.tier = GetParam().tier;
  Learner next(options, MixedJob());
  EXPECT_TRUE(Train(next, 1, 1) == OnCpuTier([](Learner& plain) {
                plain.Step(0);
                return Train(plain, 1, 1);
              }));
  process.DieSilently();  // before the daemon ends
}

TEST_P(GpuHangTest, NobodyFreesOnGpusThatHangBetweenSteps) {
  const LocalCluster cluster(1, DaemonOn(daemon_));
  FakeProcess& process = NewTrainer();
  auto learner = std::make_shared<Learner>(Options(cluster), MixedJob(), &process);
  learner->Step(0);
  process.HangGpu(0);
  daemon_.HangGpu(0);
  EXPECT_FAILS((*learner)->Rejoin(), kDeadlineExceeded, "the GPU did not finish");
  EXPECT_FALSE((*learner)->MayRejoin());
  EXPECT_FALSE((*learner)->Leave().ok());
  gpu::Abandon(learner);
}

TEST_P(GpuHangTest, NorDoLanesThatOpenOnOne) {
  const LocalCluster cluster(1, DaemonOn(daemon_));
  TrainerOptions options = Options(cluster);
  Learner(options, MixedJob(), &NewTrainer()).Step(0);
  // A lane unpins last. The gpu tier's staging stays.
  ASSERT_TRUE(Eventually([&] {
    const FakeCounters counters = own_.counters();
    return counters.pins - counters.unpins == (options.tier == Tier::kGpu ? 1 : 0) &&
           cluster.Status().jobs(0).trainers().empty();
  }));
  daemon_.HangGpu(0);
  options.device = Must(CudaDevice({0, &NewTrainer()}));
  if (const auto trainer = Trainer::Attach(options, MixedJob()); trainer.ok()) {
    EXPECT_FALSE((*trainer)->admission().shards[0].uses_ipc);
  }
  EXPECT_TRUE(Eventually([&] { return cluster.Status().daemons(0).gpus(0).has_failed(); }));
}

TEST_P(GpuHangTest, ADaemonsLanesEndDespiteAStuckStream) {
  server::DaemonOptions daemon = DaemonOn(daemon_);
  daemon.gpus.release_timeout = kShortWait;
  const LocalCluster cluster(1, daemon);
  {
    Learner learner(Options(cluster), MixedJob(), &NewTrainer());
    learner.Step(0);
    daemon_.HangOneStream(0);
  }
  EXPECT_TRUE(Eventually([&] { return cluster.Status().daemons(0).gpus(0).has_failed(); }));
}

TEST_P(GpuHangTest, ATrainerThatFindsItOutAsItLeavesStillHandsItsStateIn) {
  const LocalCluster cluster(1, DaemonOn(daemon_));
  TrainerOptions options = Options(cluster);
  Learner(options, MixedJob(), &NewTrainer()).Step(0);
  for (const bool is_one_stream : {false, true}) {
    FakeProcess& process = NewTrainer();
    TrainerOptions hasty = options;
    hasty.step_timeout_s = 3;
    hasty.device = Must(CudaDevice({0, &process}));
    const auto trainer = Must(Trainer::Attach(hasty, MixedJob()));
    is_one_stream ? process.HangOneStream(0) : process.HangGpu(0);
    const std::string state = is_one_stream ? "one stream" : "all streams";
    EXPECT_FALSE(Must(trainer->Leave(state)));
    process.DieSilently();
    TrainerOptions on_cpu = options;
    on_cpu.transport = Transport::kShm;
    EXPECT_EQ(Must(Trainer::Attach(on_cpu, MixedJob()))->admission().progress.client_state, state);
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuHangTest,
                         testing::Values(HangingPath{"Ipc", Tier::kGpu, Transport::kShm},
                                         HangingPath{"Pinned", Tier::kGpu, Transport::kShm, false},
                                         HangingPath{"Nccl", Tier::kGpu, Transport::kNccl},
                                         HangingPath{"NcclToTheCpuTier", Tier::kCpu,
                                                     Transport::kNccl}),
                         testing::PrintToStringParamName());

TEST_F(GpuFailureTest, AnInterruptedWaitForTheGpuOpensNoLanesThere) {
  struct Interrupted final : Device {
    absl::StatusOr<Event> Mark() override { return absl::CancelledError("interrupted"); }
    absl::StatusOr<Event> StartCopies(Direction, std::span<const Copy>) override {
      return absl::UnimplementedError("no view is there");
    }
    absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte>) override {
      ++pins;
      return in_use;
    }
    int pins = 0;
    std::shared_ptr<void> in_use = std::make_shared<int>();
  };
  const LocalCluster cluster(1);
  const auto device = std::make_shared<Interrupted>();
  TrainerOptions options = cluster.Options(Transport::kShm);
  options.device = device;
  const JobSpec spec{.tensors = {{"only", {3}}}};
  const Client client(options, spec);
  EXPECT_FAILS(client->Amend(spec, std::array{0}), kCancelled);
  EXPECT_FAILS(client->Flush(), kUnavailable, "it lost its lanes");
  EXPECT_FAILS(client->Rejoin(), kCancelled);
  EXPECT_EQ(device->pins, kLanesPerTrainer);
  EXPECT_EQ(device->in_use.use_count(), 1 + kLanesPerTrainer);
}

TEST_F(GpuFailureTest, ATrainerWhoseGpuFailsIsToldAndTheJobStays) {
  const LocalCluster cluster(1, DaemonOn(On({0})));
  const TrainerOptions options = OnGpuTier(cluster.Options(Transport::kShm));
  {
    FakeProcess& process = On({0});
    Learner learner(options, MixedJob(), &process);
    const ConstView gradient = learner.Compute(1, Floats(77, 1));
    process.BreakGpu(0);
    EXPECT_FAILS(learner->Push({{gradient}}), kInternal, "the trainer's device failed");
  }
  ASSERT_TRUE(Eventually([&] { return cluster.Status().jobs(0).trainers().empty(); }));
  Learner next(options, MixedJob(), &On({0}));
  EXPECT_TRUE(ThreeSteps(next) == OnCpuTier(ThreeSteps));
}

}  // namespace
}  // namespace zerod::test
