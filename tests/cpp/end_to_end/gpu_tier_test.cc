// The gpu tier, CUDA IPC and pinned buffers, on the doubles.
#include <thread>

#include "tests/cpp/end_to_end/gpu_cluster.h"
#include "tests/cpp/scratch_directory.h"

namespace zerod::test {
namespace {

// Leaves about 7 MiB for state, after the shares for buffers and scratch.
constexpr uint64_t kTightBytes = 31 * kMiB;

struct Case {
  std::string name;
  std::vector<int> daemon_gpus = {0};
  uint64_t budget_bytes = 512 * kMiB;
  Tier tier = Tier::kGpu;
  Transport transport = Transport::kShm;
  std::optional<FakeProcessOptions> trainer = FakeProcessOptions{{0}};
  bool uses_ipc = true;
  std::string fallback = {};
};

void PrintTo(const Case& each, std::ostream* out) { *out << each.name; }

class GpuPathTest : public GpuFixture, public testing::WithParamInterface<Case> {};

TEST_P(GpuPathTest, TrainsLikeTheCpuTier) {
  const Case& each = GetParam();
  const ScratchDirectory scratch;
  server::DaemonOptions daemon = DaemonOn(On(each.daemon_gpus), each.budget_bytes);
  daemon.nvme_dirs = {scratch / "disk"};
  const LocalCluster cluster(1, daemon);
  TrainerOptions options = cluster.Options(each.transport);
  options.tier = each.tier;
  Learner learner(options, MixedJob(),
                  each.trainer ? &machine_.NewProcess(*each.trainer) : nullptr);

  EXPECT_EQ(learner->admission().tier, each.tier);
  EXPECT_EQ(learner->admission().shards[0].uses_ipc, each.uses_ipc);
  const std::vector<std::string> fallbacks = learner->TakeFallbacks();
  ASSERT_EQ(fallbacks.size(), each.fallback.empty() ? 0U : 1U);
  EXPECT_TRUE(each.fallback.empty() || Mentions(fallbacks[0], each.fallback));
  EXPECT_TRUE(learner->TakeFallbacks().empty());
  EXPECT_TRUE(ThreeSteps(learner) == OnCpuTier(ThreeSteps));
  EXPECT_EQ(machine_.counters().update_launches > 0, each.tier == Tier::kGpu);
}

INSTANTIATE_TEST_SUITE_P(
    , GpuPathTest,
    testing::Values(Case{.name = "Ipc"},
                    Case{.name = "IpcWithOverflow", .budget_bytes = kTightBytes},
                    Case{.name = "IpcAndAnotherGpu", .daemon_gpus = {1, 0}},
                    Case{.name = "TrainerOnAnotherGpu", .daemon_gpus = {1}, .uses_ipc = false},
                    Case{.name = "TrainerOnTheCpu", .trainer = std::nullopt, .uses_ipc = false},
                    Case{.name = "Grpc", .transport = Transport::kGrpc, .uses_ipc = false},
                    Case{.name = "PinnedToCpuTier", .tier = Tier::kCpu, .uses_ipc = false},
                    Case{.name = "PinnedToNvmeTier", .tier = Tier::kNvme, .uses_ipc = false},
                    Case{.name = "ImportFails",
                         .trainer = FakeProcessOptions{.can_import = false, .can_pin = false},
                         .uses_ipc = false,
                         .fallback = "no CUDA IPC with daemon"},
                    Case{.name = "ProbeFails",
                         .trainer = FakeProcessOptions{.imports_wrong_memory = true},
                         .uses_ipc = false,
                         .fallback = "led to other memory"}),
    testing::PrintToStringParamName());

using GpuTierTest = GpuFixture;

// Two boxes miss the last chunk of "wide", whose sum is then left from the step before.
TEST_F(GpuTierTest, EveryRuleGivesTheSameOnEveryTierAndAnyNumberOfDaemons) {
  const std::vector<std::pair<RuleSpec, Hyperparameters>> rules{
      {{"amsgrad", {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}}, AmsGrad{{.beta2 = 0.5}}},
      {{"rmsprop", {"square_avg", "momentum_buffer", "grad_avg"}}, RmsProp{.centered = true}},
      {{"lion", {"exp_avg"}}, Lion{.weight_decay = 0.1}},
      {{"adagrad", {"sum"}}, Adagrad{.initial_accumulator_value = 1}},
      {{"lamb"}, Lamb{.lr = 0.1, .weight_decay = 0.1}}};
  for (const auto& each : rules) {
    const RuleSpec& rule = each.first;
    const auto train = [&](Tier tier, int daemons) {
      const ScratchDirectory scratch;
      server::DaemonOptions daemon = DaemonOn(On({0}), kTightBytes);
      daemon.nvme_dirs = {scratch / "disk"};
      const LocalCluster cluster(daemons, daemon);
      TrainerOptions options = cluster.Options(Transport::kShm);
      options.tier = tier;
      Learner learner(options, MixedJob(rule));
      learner.commit.groups = {each.second, each.second};
      learner.Step(0);
      const Floats ones(1000, 1);
      Must(learner->Push(
          {{Source(0, ones, Box{{0, 0}, {1, 1000}}), Source(0, ones, Box{{2, 7}, {2, 500}})}}));
      learner.Finish();
      return Train(learner, 1, 1);
    };
    const Result expected = train(Tier::kCpu, 1);
    EXPECT_NE(expected.masters[1], Pattern(MixedJob(), 0)[1]);
    EXPECT_TRUE(train(Tier::kGpu, 1) == expected) << rule.name;
    EXPECT_TRUE(train(Tier::kNvme, 1) == expected) << rule.name;
    EXPECT_TRUE(train(Tier::kCpu, 3) == expected) << rule.name;
  }
}

TEST_F(GpuTierTest, AStepOverIpcMovesNoTensorThroughTheHostAndTakesFewLaunches) {
  constexpr int kTensors = 300;
  JobSpec spec = SgdJob({});
  for (int i = 0; i < kTensors; ++i) spec.tensors.push_back({"t" + std::to_string(i), {2000}});
  const LocalCluster cluster(1, DaemonOn(On({0})));
  Learner learner(OnGpuTier(cluster.Options(Transport::kShm)), spec, &On({0}));
  std::vector<ConstView> views;
  views.reserve(kTensors);
  for (uint32_t id = 0; id < kTensors; ++id) views.push_back(learner.Compute(id, Floats(2000, 1)));

  const FakeCounters before = machine_.counters();
  Must(learner->StartPush(views));
  Must(learner->Seal(1, Ascend()));
  EXPECT_EQ(Must(learner->AwaitDecision()).outcome, Outcome::kApplied);
  learner.FetchWeights();
  const FakeCounters after = machine_.counters();
  EXPECT_EQ(after.update_launches - before.update_launches, 1);
  EXPECT_LE(after.accumulate_launches - before.accumulate_launches, 3);
  EXPECT_LE(after.event_records - before.event_records, 20);
  EXPECT_EQ(after.pageable_copies, before.pageable_copies);
  // Only sums of squares and fingerprints.
  EXPECT_LE(after.device_to_host_bytes - before.device_to_host_bytes, kTensors * 300U);
}

TEST_F(GpuTierTest, StateGoesOnlyToTheGpusThatAreNamedAndEvenly) {
  FakeProcess& process = On({0, 1, 2});
  const LocalCluster cluster(1, DaemonOn(process));
  TrainerOptions options = OnGpuTier(cluster.Options(Transport::kShm));
  options.gpus = {Must(CudaUuid({2, &process})), Must(CudaUuid({0, &process})), "GPU-other"};
  const Client client(options, SgdJob({{"w", {8, 1 << 18}}}));
  std::vector<uint32_t> gpus;
  for (const ChunkPlace& place : Must(client->Chunks(0))) gpus.push_back(place.gpu);
  EXPECT_EQ(gpus, (std::vector<uint32_t>{1, 3, 1, 3, 1, 3, 1, 3}));
  const v1::ClusterStatus status = cluster.Status();
  EXPECT_EQ(status.jobs(0).shards(0).tier(), "gpu");
  for (int gpu = 0; gpu < 3; ++gpu) {
    EXPECT_EQ(status.daemons(0).gpus(gpu).used_bytes(), machine_.used_bytes(gpu));
  }

  options.job = "elsewhere";
  options.gpus = {"GPU-other"};
  EXPECT_EQ(Client(options, SgdJob({{"w", {8}}}))->admission().tier, Tier::kCpu);
}

TEST_F(GpuTierTest, TheBudgetHoldsStateAndBuffersAndTheLastChunksOverflow) {
  const LocalCluster cluster(1, DaemonOn(On({0}), kTightBytes));
  const Client first(OnGpuTier(cluster.Options(Transport::kShm)), SgdJob({{"w", {8, 1 << 18}}}));
  std::vector<uint32_t> gpus;
  for (const ChunkPlace& place : Must(first->Chunks(0))) gpus.push_back(place.gpu);
  EXPECT_EQ(gpus, (std::vector<uint32_t>{1, 1, 1, 0, 0, 0, 0, 0}));

  TrainerOptions options = OnGpuTier(cluster.Options(Transport::kShm));
  options.device = Must(CudaDevice({0, &On({0})}));
  std::vector<Client> more;
  for (const char* job : {"job2", "job3"}) {
    options.job = job;
    EXPECT_EQ(more.emplace_back(options, SgdJob({{"w", {8}}}))->admission().tier, Tier::kCpu);
  }
  EXPECT_LE(machine_.used_bytes(0), kTightBytes);
}

TEST_F(GpuTierTest, TrainersOnTwoGpusAndTwoDaemonsAddUp) {
  const auto run = [](const LocalCluster& cluster, std::array<FakeProcess*, 2> processes) {
    std::array<Result, 2> results;
    OnTwoThreads([&](uint32_t rank) {
      Learner learner(OnGpuTier(cluster.Options(Transport::kShm, rank, 2)), MixedJob(),
                      processes[rank]);
      results[rank] = Train(learner, 0, 3, static_cast<int>(rank));
    });
    EXPECT_TRUE(results[0] == results[1]);
    return results[0];
  };
  LocalCluster cluster(1, DaemonOn(On({0, 1})));
  cluster.Add(DaemonOn(On({1})));
  EXPECT_TRUE(run(cluster, {&On({0}), &On({1})}) == run(LocalCluster(1), {}));
}

TEST_F(GpuTierTest, ANonFiniteGradientSkipsTheStep) {
  const LocalCluster cluster(1, DaemonOn(On({0})));
  Learner learner(OnGpuTier(cluster.Options(Transport::kShm)), MixedJob(), &On({0}));
  const Result before = Train(learner, 0, 0);
  Must(learner.Backward(0));
  Must(learner->Push({{learner.Compute(1, Floats(77, INFINITY))}}));
  const Decision decision = learner.Finish();
  EXPECT_EQ(decision.outcome, Outcome::kSkipped);
  EXPECT_EQ(decision.reason, "bias");
  EXPECT_TRUE(Train(learner, 0, 0).masters[0] == before.masters[0]);
  EXPECT_EQ(learner.Step(1).outcome, Outcome::kApplied);
}

TEST_F(GpuTierTest, AnEditThatIsStillQueuedIsNoticed) {
  const LocalCluster cluster(1, DaemonOn(On({0})));
  Learner learner(OnGpuTier(cluster.Options(Transport::kShm)), MixedJob(), &On({0}));
  learner.Step(0);
  EXPECT_TRUE(learner.Edited().empty());
  learner.Spoil(0, 2'000'001);
  learner.Spoil(3, 329);
  EXPECT_EQ(learner.Edited(), (std::vector<uint32_t>{0, 3}));
  learner.FetchWeights();
  EXPECT_TRUE(learner.Edited().empty());
}

TEST_F(GpuTierTest, ASaveAndASnapshotHoldTheirStepAndLoadBack) {
  const ScratchDirectory scratch;
  server::DaemonOptions daemon = DaemonOn(On({0}), kTightBytes);
  daemon.checkpoint_roots = {scratch / "saved"};
  const LocalCluster cluster(1, daemon);
  const TrainerOptions options = OnGpuTier(cluster.Options(Transport::kShm));
  Learner learner(options, MixedJob(), &On({0}));
  const Tensors masters = Train(learner, 0, 1).masters;
  const int64_t pageable_copies = machine_.counters().pageable_copies;
  Must(Must(learner->StartSave({.directory = scratch / "saved", .tag = "idle"}))->Wait(30));
  EXPECT_EQ(machine_.counters().pageable_copies, pageable_copies);
  const auto snapshot = Must(Snapshot::Open({options.address, options.job}, /*masters=*/true));
  const auto save = Must(learner->StartSave({.directory = scratch / "saved"}));
  const Result later = Train(learner, 1, 2);

  Floats seen = Filled(MixedJob(), 0)[0];
  Must(snapshot->Fetch({{Target(0, seen)}}));
  EXPECT_TRUE(seen == masters[0]);
  EXPECT_TRUE(Must(save->Wait(30)));
  const auto resume = [&](Learner& any) {
    Must(Must(any->Load({.directory = scratch / "saved"})).error);
    return Train(any, 1, 2);
  };
  EXPECT_TRUE(resume(learner) == later);
  EXPECT_TRUE(OnCpuTier(resume) == later);
}

TEST_F(GpuTierTest, AnAmendedJobKeepsItsStateWhereverThatMoves) {
  const auto run = [](Learner& learner) {
    Train(learner, 0, 1);
    JobSpec spec = learner.spec();
    spec.tensors[4].kind = TensorKind::kTrainable;
    spec.tensors.insert(spec.tensors.begin() + 2, {"new", {500'000}});
    learner.Amend(spec, {0, 1, -1, 2, 3, 4, 5, 6});
    return Train(learner, 1, 2);
  };
  const Result expected = OnCpuTier(run);
  // All fits; the new tensor overflows; and some have overflowed before.
  for (const uint64_t budget_bytes : {512 * kMiB, 40 * kMiB, kTightBytes}) {
    const LocalCluster cluster(1, DaemonOn(On({0}), budget_bytes));
    Learner learner(OnGpuTier(cluster.Options(Transport::kShm)), MixedJob(), &On({0}));
    EXPECT_TRUE(run(learner) == expected) << budget_bytes;
  }
}

TEST_F(GpuTierTest, AnAmendmentMovesNoChunkThatStillFits) {
  const LocalCluster cluster(1, DaemonOn(On({0, 1}), kTightBytes));
  Learner learner(OnGpuTier(cluster.Options(Transport::kShm)), MixedJob());
  const auto gpus_from = [&](uint32_t first_tensor) {
    std::vector<uint32_t> gpus;
    for (uint32_t id = first_tensor; id < learner.spec().tensors.size(); ++id) {
      for (const ChunkPlace& place : Must(learner->Chunks(id))) gpus.push_back(place.gpu);
    }
    return gpus;
  };
  const std::vector<uint32_t> before = gpus_from(0);
  JobSpec spec = MixedJob();
  spec.tensors.insert(spec.tensors.begin(), {"new", {2'000'000}});
  learner.Amend(spec, {-1, 0, 1, 2, 3, 4, 5, 6});
  EXPECT_EQ(gpus_from(1), before);
  EXPECT_EQ(Must(learner->Chunks(0)).front().gpu, 0U);
}

// Each of the new allocations draws on all the old ones, so none of those is freed early.
TEST_F(GpuTierTest, AnAmendmentThatWouldExceedTheBudgetOnTheWayIsRefused) {
  constexpr int kSide = 4;
  const LocalCluster cluster(1, DaemonOn(On({0}), 560 * kMiB));
  JobSpec spec;
  for (int id = 0; id < kSide * kSide; ++id) {
    spec.tensors.push_back({std::to_string(id), {int64_t{2} << 20}});
  }
  Learner learner(OnGpuTier(cluster.Options(Transport::kShm)), spec);
  JobSpec shuffled;
  std::vector<int32_t> sources;
  for (int id = 0; id < kSide * kSide; ++id) {
    shuffled.tensors.push_back(spec.tensors[sources.emplace_back(id % kSide * kSide + id / kSide)]);
  }
  EXPECT_FAILS(learner->Amend(shuffled, sources), kResourceExhausted, "--gpu-memory");
  EXPECT_EQ(learner.Masters().back()[1], Pattern(spec, 0).back()[1]);
}

TEST_F(GpuTierTest, LargerBuffersLeaveRoomForTheOtherTrainers) {
  constexpr uint32_t kTrainers = 8;
  const JobSpec spec{
      .tensors = {{"frozen", {8 << 20}, DType::kFloat32, TensorKind::kFrozen}, {"trained", {1}}}};
  const LocalCluster cluster(1, {.memory_bytes = 200 * kMiB});
  std::array<std::optional<Learner>, kTrainers> learners;
  {
    std::vector<std::jthread> threads;
    threads.reserve(kTrainers);
    for (uint32_t rank = 0; rank < kTrainers; ++rank) {
      threads.emplace_back([&, rank, process = &On({static_cast<int>(rank) % kGpus})] {
        learners[rank].emplace(cluster.Options(Transport::kShm, rank, kTrainers), spec, process);
      });
    }
  }
  EXPECT_EQ(cluster.Status().jobs(0).trainers_size(), kTrainers);
}

TEST_F(GpuTierTest, AFullGpuRefusesAJobOrAnAmendmentAndLosesNothing) {
  const LocalCluster cluster(1, DaemonOn(On({0})));
  TrainerOptions options = OnGpuTier(cluster.Options(Transport::kShm));
  Learner learner(options, MixedJob());
  const gpu::Memory hog =
      Must(Must(On({0}).Gpus())[0]->Allocate(kGpuBytes - machine_.used_bytes(0) - 10 * kMiB));
  options.job = "another";
  EXPECT_FAILS(Trainer::Attach(options, MixedJob()), kResourceExhausted, "lower --gpu-memory");
  JobSpec larger = MixedJob();
  larger.tensors.push_back({"new", {500'000}});
  EXPECT_FAILS(learner->Amend(larger, {{0, 1, 2, 3, 4, 5, 6, -1}}), kResourceExhausted, "GPU 0");
  EXPECT_TRUE(ThreeSteps(learner) == OnCpuTier(ThreeSteps));
  EXPECT_FALSE(cluster.Status().daemons(0).gpus(0).has_failed());
}

TEST_F(GpuTierTest, ADaemonThatCannotUseItsGpusDoesNotStart) {
  const auto start = [](const server::GpuOptions& gpus) {
    return server::Daemon::Start({.listen = FreshSocket(), .memory_bytes = kMiB, .gpus = gpus});
  };
  FakeProcess* const two = &On({0, 1});
  EXPECT_FAILS(start({{"0"}, {}, "", &machine_.NewProcess({.has_driver = false})}),
               kFailedPrecondition, "--gpu: ");
  EXPECT_FAILS(start({{"2"}, {}, "", two}), kInvalidArgument, "no GPU '2'; this process sees 0 (");
  EXPECT_FAILS(start({{"1", "1"}, {}, "", two}), kInvalidArgument, "named twice");
  EXPECT_FAILS(start({{"0"}, {1, 2}, "", two}), kInvalidArgument, "2 sizes for 1 GPUs");
  EXPECT_FAILS(start({{"0", "1"}, {1, 2 * kGpuBytes}, "", two}), kInvalidArgument, "GPU 1");
}

TEST_F(GpuTierTest, ExportedBuffersOutliveTheJobUntilTheTrainerLetsGo) {
  const LocalCluster cluster(1, DaemonOn(On({0})));
  {
    Learner learner(OnGpuTier(cluster.Options(Transport::kShm)), MixedJob(), &On({0}));
    const uint64_t with_job = machine_.used_bytes(0);
    Must(cluster.Delete("job"));
    ASSERT_TRUE(Eventually([&] { return machine_.used_bytes(0) < with_job - 13 * kMiB; }));
    absl::Status status = learner.Backward(0);
    status.Update(learner->Seal(2, MixedCommit()));
    EXPECT_FAILS(status, kAborted, "deleted");
  }
  EXPECT_TRUE(Eventually([&] { return machine_.used_bytes(0) == 0; }));
}

TEST_F(GpuTierTest, AViewOnADeviceNeedsOne) {
  const LocalCluster cluster(1);
  const Client client(cluster.Options(Transport::kShm), SgdJob({{"w", {2}}}));
  Floats values{1, 2};
  View view = Target(0, values);
  view.on_device = true;
  EXPECT_FAILS(client->Fetch({{view}}), kInvalidArgument, "was given none");
  EXPECT_FAILS(client->Push({{{0, DType::kFloat32, view.bytes, {}, {}, true}}}), kInvalidArgument);
  EXPECT_EQ(client.Fetch(), (Tensors{{0, 0}}));
}

TEST_F(GpuTierTest, RememberDoesNotWaitForAFetchThatWasStarted) {
  struct Busy final : Device {
    absl::StatusOr<Event> Mark() override {
      return Event([this] { return is_idle.load(); });
    }
    absl::StatusOr<Event> StartCopies(Direction, std::span<const Copy>) override { return Mark(); }
    absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte>) override { return nullptr; }

    std::atomic<bool> is_idle = false;
  };
  const auto device = std::make_shared<Busy>();
  const LocalCluster cluster(1);
  TrainerOptions options = cluster.Options(Transport::kShm);
  options.device = device;
  const Client client(options, SgdJob({{"late", {2}}, {"early", {2}}}));
  Floats late(2);
  View view = Target(0, late);
  view.on_device = true;
  const uint64_t ticket = Must(client->StartFetch({{view}}));

  const Floats early{1, 2};
  Must(client->Remember({{Source(1, early)}}));
  device->is_idle = true;
  Must(client->AwaitFetch(ticket));
  EXPECT_TRUE(Must(client->Edited({{Source(1, early)}})).empty());
}

// Each wait of one step is removed in turn, in the trainer and in the daemon.
class RemovedWaitTest : public testing::TestWithParam<bool> {};

TEST_P(RemovedWaitTest, IsCaught) {
  const bool over_ipc = GetParam();
  // Returns how many events the step took; or nothing if it went wrong in any way.
  const auto step = [&](bool in_daemon, int64_t skipped) -> std::optional<int64_t> {
    FakeMachine machine(1, 1024 * kMiB);
    FakeProcess& daemon = machine.NewProcess();
    FakeProcess& trainer = machine.NewProcess();
    FakeProcess& process = in_daemon ? daemon : trainer;
    const LocalCluster cluster(1, {.memory_bytes = 256 * kMiB, .gpus = {{"0"}, {}, "", &daemon}});
    TrainerOptions options = cluster.Options(Transport::kShm);
    options.tier = Tier::kGpu;
    options.cuda_ipc = over_ipc;
    Learner learner(options, SgdJob({{"w", {4}}}), &trainer);
    const int64_t before = process.events_recorded();
    if (skipped > 0) process.SkipWait(before + skipped);
    try {
      Must(learner->Push({{learner.Compute(0, Floats(4, 3))}}));
      Must(learner->Seal(1, Ascend()));
      if (Must(learner->AwaitDecision()).grad_norm != 6) return std::nullopt;
      Floats masters(4);
      Must(Must(Snapshot::Open({options.address, options.job}))->Fetch({{Target(0, masters)}}));
      learner.Spoil(0, 0);  // the caller's last use of the old weights
      learner.FetchWeights();
      const int64_t events = process.events_recorded() - before;
      const Bytes weights = learner.Weights()[0];
      const bool is_right = masters[0] == Pattern(learner.spec(), 0)[0][0] + 3 &&
                            std::memcmp(weights.data(), masters.data(), weights.size()) == 0 &&
                            learner.Edited().empty() && machine.violations().empty();
      return is_right ? std::optional(events) : std::nullopt;
    } catch (const std::runtime_error&) {
      return std::nullopt;
    }
  };
  for (const bool in_daemon : {false, true}) {
    const std::optional<int64_t> events = step(in_daemon, 0);
    ASSERT_TRUE(events);
    std::string caught;
    for (int64_t skipped = 1; skipped <= *events; ++skipped) {
      caught += step(in_daemon, skipped) ? '.' : 'x';
    }
    // The daemon's first is for the push. It guards the buffer, which only the next test uses
    // again.
    EXPECT_EQ(caught, in_daemon ? ".xxxx" : "xxxxx");
  }
}

TEST_P(RemovedWaitTest, ForAPushIsCaughtOnceItsBufferIsUsedAgain) {
  constexpr int kPushes = kLaneBuffers + 1;
  const auto is_right = [&](bool skips) {
    FakeMachine machine(1, 1024 * kMiB);
    FakeProcess& daemon = machine.NewProcess();
    const LocalCluster cluster(1, {.memory_bytes = 256 * kMiB, .gpus = {{"0"}, {}, "", &daemon}});
    TrainerOptions options = cluster.Options(Transport::kShm);
    options.tier = Tier::kGpu;
    options.cuda_ipc = GetParam();
    Learner learner(options, SgdJob({{"w", {1}}}), &machine.NewProcess());
    for (int push = 1; skips && push <= kPushes; ++push) {
      daemon.SkipWait(daemon.events_recorded() + push);
    }
    absl::Status status;
    for (int push = 0; push < kPushes; ++push) {
      status.Update(learner->Push({{learner.Compute(0, {static_cast<float>(1 << push)})}}));
    }
    status.Update(learner->Seal(1, Ascend()));
    const absl::StatusOr<Decision> decision = learner->AwaitDecision();
    return status.ok() && decision.ok() && decision->grad_norm == (1 << kPushes) - 1 &&
           machine.violations().empty();
  };
  EXPECT_TRUE(is_right(false));
  EXPECT_FALSE(is_right(true));
}

INSTANTIATE_TEST_SUITE_P(, RemovedWaitTest, testing::Bool());

}  // namespace
}  // namespace zerod::test
