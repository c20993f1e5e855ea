// How much of a GPU a job takes, and for which tensors, on the doubles.
#include "common/footprint.h"
#include "tests/cpp/end_to_end/gpu_cluster.h"

namespace zerod::test {
namespace {

class GpuLimitsTest : public GpuFixture {
 protected:
  using Gpus = std::vector<uint32_t>;

  static server::DaemonOptions WithDefaultBudget(FakeProcess& process) {
    server::DaemonOptions options = DaemonOn(process);
    options.gpus.budget_bytes.clear();
    return options;
  }

  static TrainerOptions Allowing(uint64_t bytes, TrainerOptions options) {
    options.gpu_allowance_bytes = bytes;
    return OnGpuTier(std::move(options));
  }

  // Each chunk of "trained" has 2 MiB of state, and each of "base" and "codes" 1 MiB.
  static JobSpec Adapted(int64_t trained_chunks = 2) {
    return SgdJob({{"base", {4, 1 << 18}, DType::kFloat32, TensorKind::kFrozen},
                   {"trained", {trained_chunks, 1 << 18}},
                   {"norm", {100}, DType::kFloat32, TensorKind::kFrozen},
                   {"codes", {1 << 18}, DType::kFloat32, TensorKind::kBuffer}});
  }

  template <typename Member>
  static Gpus GpusOf(const Member& member, uint32_t tensor) {
    Gpus gpus;
    for (const ChunkPlace& place : Must(member->Chunks(tensor))) gpus.push_back(place.gpu);
    return gpus;
  }
};

TEST_F(GpuLimitsTest, WhatTrainersKeepThemselvesIsOnNoGpu) {
  const LocalCluster cluster(1, DaemonOn(On({0})));
  const Client client(OnGpuTier(cluster.Options(Transport::kShm)), Adapted());
  EXPECT_EQ(GpusOf(client, 0), Gpus(4, 0));
  EXPECT_EQ(GpusOf(client, 1), Gpus(2, 1));
  EXPECT_EQ(GpusOf(client, 3), Gpus(1, 0));
  EXPECT_EQ(machine_.used_bytes(0), kGpuScratchBytes + 2 * (2 * kMiB + kGpuChunkRecordBytes));
  EXPECT_EQ(client->admission().shards[0].overflow_bytes, 0U);
}

TEST_F(GpuLimitsTest, AJobThatTrainsNothingTakesNoGpuMemory) {
  const LocalCluster cluster(1, DaemonOn(On({0})));
  TrainerOptions options = OnGpuTier(cluster.Options(Transport::kShm));
  options.device = Must(CudaDevice({0, &On({0})}));
  const Client client(options, SgdJob({Adapted().tensors[0]}));
  EXPECT_EQ(machine_.used_bytes(0), 0U);
}

TEST_F(GpuLimitsTest, ReleasedWeightsAreOnTheGpuUntilATrainerComesThatKeepsThem) {
  const LocalCluster cluster(1, DaemonOn(On({0})));
  TrainerOptions options = OnGpuTier(cluster.Options(Transport::kShm));
  options.least_released_elements = 101;
  const Tensors values = Pattern(Adapted(), 1);
  {
    const Client releasing(options, Adapted(), values);
    EXPECT_EQ(GpusOf(releasing, 0), Gpus(4, 1));
    EXPECT_EQ(GpusOf(releasing, 2), Gpus(1, 0));
  }
  options.least_released_elements = 0;
  const Client keeping(options, Adapted());
  EXPECT_EQ(GpusOf(keeping, 0), Gpus(4, 0));
  EXPECT_TRUE(keeping.Fetch() == values);
}

TEST_F(GpuLimitsTest, AWeightGoesToTheGpuWhenItIsUnfrozen) {
  const LocalCluster cluster(1, DaemonOn(On({0})));
  JobSpec spec = Adapted();
  const Tensors values = Pattern(spec, 1);
  const Client client(OnGpuTier(cluster.Options(Transport::kShm)), spec, values);
  spec.tensors[0].kind = TensorKind::kTrainable;
  Must(client->Amend(spec, {{0, 1, 2, 3}}));
  EXPECT_EQ(GpusOf(client, 0), Gpus(4, 1));
  EXPECT_TRUE(client.Fetch() == values);
}

TEST_F(GpuLimitsTest, FrozenWeightsNeedMainMemoryAndDoNotFollowADaemonThatJoins) {
  JobSpec spec = Adapted(8);
  spec.tensors[0].shape = {40, 1 << 18};
  server::DaemonOptions small = DaemonOn(On({1}));
  small.memory_bytes = 80 * kMiB;
  {
    const LocalCluster alone(1, small);
    EXPECT_FAILS(Trainer::Attach(OnGpuTier(alone.Options(Transport::kShm)), spec),
                 kResourceExhausted, "raise --memory");
  }

  LocalCluster cluster(1, DaemonOn(On({0})));
  const Client client(OnGpuTier(cluster.Options(Transport::kShm)), spec);
  cluster.Add(small);
  EXPECT_TRUE(client.Finish().moved);
  ASSERT_EQ(client->admission().shards.size(), 2U);
  for (const ChunkPlace& place : Must(client->Chunks(0))) EXPECT_EQ(place.shard, 0U);
  EXPECT_EQ(client->admission().shards[1].gpu_bytes, client->admission().shards[0].gpu_bytes);
}

TEST_F(GpuLimitsTest, StateFollowsTheAllowanceBothWaysAndTrainsTheSame) {
  const LocalCluster plain(1);
  Learner oracle(plain.Options(Transport::kShm), MixedJob());
  const LocalCluster cluster(1, WithDefaultBudget(On({0})));
  Learner learner(Allowing(15 * kMiB, cluster.Options(Transport::kShm)), MixedJob(), &On({0}));
  int step = 0;
  for (const uint64_t allowed_bytes : {15 * kMiB, 500 * kMiB, 17 * kMiB, kMiB, 500 * kMiB}) {
    learner->SetGpuAllowance(allowed_bytes);
    EXPECT_TRUE(Train(learner, step, 2) == Train(oracle, step, 2)) << allowed_bytes;
    step += 2;
    const Admission::Shard& shard = learner->admission().shards[0];
    EXPECT_LE(shard.gpu_bytes, allowed_bytes);
    EXPECT_EQ(shard.gpu_bytes == 0, allowed_bytes == kMiB);
    EXPECT_EQ(shard.overflow_bytes == 0, allowed_bytes == 500 * kMiB);
    EXPECT_EQ(shard.uses_ipc, shard.gpu_bytes > 0);
    // Besides the state there are the learner's own arrays, and the buffers of two lanes.
    EXPECT_TRUE(Eventually([&] { return machine_.used_bytes(0) < shard.gpu_bytes + 24 * kMiB; }));
  }
}

TEST_F(GpuLimitsTest, TheLeastOfTheTrainersAllowancesHoldsOnEveryGpu) {
  const LocalCluster cluster(1, WithDefaultBudget(On({0, 1})));
  OnTwoThreads([&](uint32_t rank) {
    const Client client(Allowing(500 * kMiB, cluster.Options(Transport::kShm, rank, 2)),
                        Adapted(16));
    client->SetGpuAllowance((rank == 0 ? 400 : 15) * kMiB);
    EXPECT_TRUE(client.Finish().moved);
    const Admission::Shard& shard = client->admission().shards[0];
    const uint64_t each_bytes = kGpuScratchBytes + 3 * (2 * kMiB + kGpuChunkRecordBytes);
    EXPECT_EQ(shard.bytes_on_gpus, std::vector(2, each_bytes));
    EXPECT_EQ(shard.overflow_bytes, 20 * kMiB);
    EXPECT_FALSE(client.Finish().moved);
  });
}

TEST_F(GpuLimitsTest, AnAllowanceThatNamesItsGpuHoldsThereAlone) {
  const LocalCluster cluster(1, WithDefaultBudget(On({0, 1})));
  OnTwoThreads([&](uint32_t rank) {
    const Client client(Allowing(500 * kMiB, cluster.Options(Transport::kShm, rank, 2)),
                        Adapted(16));
    client->SetGpuAllowance((rank == 0 ? 400 : 15) * kMiB,
                            client->admission().shards[0].gpus[rank]);
    EXPECT_TRUE(client.Finish().moved);
    const Admission::Shard& shard = client->admission().shards[0];
    EXPECT_LE(shard.bytes_on_gpus[1], 15 * kMiB);
    EXPECT_EQ(shard.overflow_bytes, 0U);
  });
}

TEST_F(GpuLimitsTest, GrowthWaitsForASnapshot) {
  const LocalCluster cluster(1, WithDefaultBudget(On({0})));
  const TrainerOptions options = Allowing(15 * kMiB, cluster.Options(Transport::kShm));
  const Client client(options, Adapted(16));
  auto snapshot = Must(Snapshot::Open({options.address, options.job}));
  client->SetGpuAllowance(500 * kMiB);
  EXPECT_FALSE(client.Finish().moved);
  snapshot.reset();
  EXPECT_TRUE(Eventually([&] { return client.Finish().moved; }));
}

TEST_F(GpuLimitsTest, StateGivesWayAsFarAsMainMemoryCanHoldIt) {
  server::DaemonOptions daemon = WithDefaultBudget(On({0}));
  daemon.memory_bytes = 130 * kMiB;
  const LocalCluster cluster(1, daemon);
  const Client client(Allowing(500 * kMiB, cluster.Options(Transport::kShm)), Adapted(60));
  client->SetGpuAllowance(15 * kMiB);
  EXPECT_TRUE(client.Finish().moved);
  EXPECT_GT(client->admission().shards[0].overflow_bytes, 16 * kMiB);
  EXPECT_GT(client->admission().shards[0].gpu_bytes, 15 * kMiB);
  EXPECT_FALSE(client.Finish().moved);
}

TEST_F(GpuLimitsTest, AnAmendmentTakesANewAllowanceAtOnce) {
  const LocalCluster cluster(1, WithDefaultBudget(On({0})));
  JobSpec spec = Adapted(16);
  const Tensors values = Pattern(spec, 1);
  const Client client(Allowing(500 * kMiB, cluster.Options(Transport::kShm)), spec, values);
  spec.tensors[0].kind = TensorKind::kTrainable;
  client->SetGpuAllowance(15 * kMiB);
  Must(client->Amend(spec, {{0, 1, 2, 3}}));
  EXPECT_LE(client->admission().shards[0].gpu_bytes, 15 * kMiB);
  EXPECT_TRUE(client.Fetch() == values);
}

TEST_F(GpuLimitsTest, ASmallGainIsNotWorthAMove) {
  const LocalCluster cluster(1, WithDefaultBudget(On({0})));
  const Client client(Allowing(15 * kMiB, cluster.Options(Transport::kShm)), Adapted(40));
  client->SetGpuAllowance(19 * kMiB);
  EXPECT_FALSE(client.Finish().moved);
  client->SetGpuAllowance(29 * kMiB);
  EXPECT_TRUE(client.Finish().moved);
}

TEST_F(GpuLimitsTest, ABudgetThatWasSetTakesNoNoticeOfAllowances) {
  const LocalCluster cluster(1, DaemonOn(On({0})));
  const Client client(Allowing(15 * kMiB, cluster.Options(Transport::kShm)), Adapted(16));
  client->SetGpuAllowance(kMiB);
  EXPECT_FALSE(client.Finish().moved);
  EXPECT_EQ(GpusOf(client, 1), Gpus(16, 1));
}

TEST_F(GpuLimitsTest, WithoutAnAllowanceAJobLeavesHalfOfTheGpu) {
  FakeMachine machine(1, 100 * kMiB);
  const LocalCluster cluster(1, WithDefaultBudget(machine.NewProcess()));
  const Client client(OnGpuTier(cluster.Options(Transport::kShm)), Adapted(40));
  EXPECT_GT(machine.used_bytes(0), 30 * kMiB);
  EXPECT_LE(machine.used_bytes(0) + GpuBuffersBytes(100 * kMiB), 50 * kMiB);
}

TEST_F(GpuLimitsTest, TheGpuKeepsWhatMainMemoryCannotHold) {
  server::DaemonOptions daemon = WithDefaultBudget(On({0}));
  daemon.memory_bytes = 100 * kMiB;
  const LocalCluster cluster(1, daemon);
  const Client client(Allowing(15 * kMiB, cluster.Options(Transport::kShm)), Adapted(50));
  const uint64_t gpu_bytes = client->admission().shards[0].gpu_bytes;
  EXPECT_GT(gpu_bytes, 60 * kMiB);
  EXPECT_LT(gpu_bytes, 90 * kMiB);
  client->SetGpuAllowance(15 * kMiB);
  const Decision decision = client.Finish();
  EXPECT_EQ(std::pair(decision.outcome, decision.moved), std::pair(Outcome::kApplied, false));
}

TEST_F(GpuLimitsTest, AnAllowanceThatTheGpuCannotHonourChangesNothing) {
  const LocalCluster cluster(1, WithDefaultBudget(On({0})));
  Learner learner(Allowing(15 * kMiB, cluster.Options(Transport::kShm)), MixedJob());
  const gpu::Memory hog =
      Must(Must(On({0}).Gpus())[0]->Allocate(kGpuBytes - machine_.used_bytes(0) - 10 * kMiB));
  const uint64_t overflow_bytes = learner->admission().shards[0].overflow_bytes;
  learner->SetGpuAllowance(500 * kMiB);
  EXPECT_TRUE(ThreeSteps(learner) == OnCpuTier(ThreeSteps));
  EXPECT_EQ(learner->admission().shards[0].overflow_bytes, overflow_bytes);
}

}  // namespace
}  // namespace zerod::test
