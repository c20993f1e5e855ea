// A trainer that reads, revises, keeps and replaces sums, on every tier and with backups.
#include <gtest/gtest.h>

#include <cmath>

#include "tests/cpp/end_to_end/gpu_cluster.h"
#include "tests/cpp/scratch_directory.h"

namespace zerod::test {
namespace {

enum : uint32_t { kEdited, kKept, kCleared, kAssigned, kOwnState, kSmall };

// A tensor of this size has two chunks.
constexpr int64_t kSumElements = 270'000;

JobSpec JobOfSums() {
  return {.tensors = {{"edited", {kSumElements}, DType::kBFloat16},
                      {"kept", {kSumElements}},
                      {"cleared", {kSumElements}},
                      {.name = "assigned", .shape = {kSumElements}, .group = 1},
                      {"state", {kSumElements}, DType::kFloat32, TensorKind::kState},
                      {"small", {1}}},
          .groups = 2,
          .group_rules = {{"sgd", {}}, {"assign", {}}}};
}

Commit SumsCommit() { return {.groups = {Sgd{.lr = 1, .maximize = true}, Assign{}}}; }

Floats All(float value) { return Floats(kSumElements, value); }

Floats Slot(const Client& client, uint32_t tensor, const std::string& slot = "master") {
  Floats values = All(-1);
  Must(client->Fetch({{Target(tensor, values)}}, slot));
  return values;
}

void PushAll(const Client& client, uint32_t tensor, float value, bool replaces = false) {
  Must(client->Push({{Source(tensor, All(value))}}, {.replaces = replaces}));
}

Norms MeasureSums(const Client& client) {
  Norms norms;
  Must(client->Seal(2, std::nullopt));
  EXPECT_TRUE(Must(client->AwaitNorm(&norms)).has_value());
  return norms;
}

struct SumsCase {
  std::string name;
  Tier tier = Tier::kCpu;
  uint32_t replicas = 1;
  uint64_t gpu_bytes = 512 * kMiB;
};

void PrintTo(const SumsCase& each, std::ostream* out) { *out << each.name; }

class SumsTest : public GpuFixture, public testing::WithParamInterface<SumsCase> {};

TEST_P(SumsTest, AreReadRevisedKeptAndReplaced) {
  const SumsCase& each = GetParam();
  const ScratchDirectory scratch;
  server::DaemonOptions daemon = DaemonOn(On({0}), each.gpu_bytes);
  daemon.nvme_dirs = {scratch / "disk"};
  LocalCluster cluster(static_cast<int>(each.replicas), daemon);
  TrainerOptions options = cluster.Options(Transport::kShm);
  options.address = cluster.daemons.front()->address().ToString();
  options.tier = each.tier;
  options.replicas = each.replicas;
  const Client client(options, JobOfSums());

  int on_gpu = 0;
  for (const uint32_t tensor : {kEdited, kKept, kCleared, kAssigned}) {
    for (const ChunkPlace& chunk : Must(client->Chunks(tensor))) on_gpu += chunk.gpu > 0 ? 1 : 0;
  }
  EXPECT_EQ(on_gpu > 0, each.tier == Tier::kGpu);
  EXPECT_EQ(on_gpu == 8, each.name == "Gpu");

  PushAll(client, kEdited, 100);
  MeasureSums(client);
  ASSERT_TRUE(Must(client->Reopen({.restarts = true})));
  EXPECT_TRUE(Slot(client, kEdited, "gradient") == All(0));

  Floats edited = All(2);
  edited.front() = -40;
  edited.back() = 40;
  Must(client->Push({{Source(kEdited, edited)}}, {}));
  for (const uint32_t tensor : {kKept, kCleared, kAssigned}) PushAll(client, tensor, 6);
  EXPECT_NEAR(MeasureSums(client).of_tensor.at(kKept), 3 * std::sqrt(kSumElements), 1e-3);
  EXPECT_TRUE(Slot(client, kEdited, "gradient") == edited);
  ASSERT_TRUE(Must(client->Reopen({.cleared = {kCleared}, .edits = {{{kEdited}, 0.5, -3, 5}}})));
  Must(client->Push({{Source(kCleared, {8}, Box{{1}, {1}})}}, {}));
  const Norms norms = MeasureSums(client);
  EXPECT_NEAR(norms.of_tensor.at(kEdited), std::sqrt(kSumElements + 32) / 2, 1e-3);
  EXPECT_EQ(norms.of_tensor.at(kCleared), 4);
  const std::unique_ptr<Save> save = Must(client->StartSave({.directory = scratch / "saved"}));

  ASSERT_TRUE(Must(client->Reopen({})));
  PushAll(client, kAssigned, 7, /*replaces=*/true);
  PushAll(client, kOwnState, 9);
  Commit commit = SumsCommit();
  commit.factors = {4};
  commit.kept = {kKept};
  ASSERT_TRUE(client.Finish(2, commit).keeps_sums);
  EXPECT_TRUE(Slot(client, kKept) == All(0));

  PushAll(client, kKept, 4);
  PushAll(client, kEdited, 1000);
  commit = SumsCommit();
  commit.ignored = {kEdited};
  const Decision decision = client.Finish(2, commit);
  EXPECT_NEAR(decision.grad_norm, 5 * std::sqrt(kSumElements), 1e-3);
  EXPECT_EQ(decision.changed, std::vector<uint32_t>{kKept});

  edited = All(2);
  edited.front() = -6;
  edited.back() = 10;
  Floats cleared = All(0);
  cleared[1] = 4;
  const Tensors expected{edited, All(5), cleared, All(7), All(9)};
  const auto expect_masters = [&] {
    for (uint32_t id = 0; id < expected.size(); ++id) {
      EXPECT_TRUE(Slot(client, id) == expected[id]) << id;
    }
  };
  expect_masters();
  ASSERT_OK(save->Wait(30));
  if (each.replicas > 1) {
    cluster.daemons.pop_back();
    ASSERT_TRUE(Eventually([&] { return client->state().is_cut_off; }));
    ASSERT_OK(client->Rejoin());
    EXPECT_EQ(cluster.Status().jobs(0).failovers(), 1U);
    expect_masters();
  }
  EXPECT_EQ(client->admission().update_counts, (std::vector<uint64_t>{1, 1, 1, 1, 1, 0}));

  // The save has the state from before the step during which it was pinned.
  ASSERT_OK(Must(client->Load({.directory = scratch / "saved"})).error);
  for (uint32_t id = 0; id < expected.size(); ++id) EXPECT_TRUE(Slot(client, id) == All(0)) << id;
}

INSTANTIATE_TEST_SUITE_P(Tiers, SumsTest,
                         testing::Values(SumsCase{"Cpu"}, SumsCase{"Nvme", Tier::kNvme},
                                         SumsCase{"Gpu", Tier::kGpu},
                                         SumsCase{"GpuAndOverflow", Tier::kGpu, 1, 31 * kMiB},
                                         SumsCase{"CpuWithBackups", Tier::kCpu, 2},
                                         SumsCase{"NvmeWithBackups", Tier::kNvme, 2}));

TEST(ResultsTest, CountOnlyInAnAppliedStepWhereEveryChunkHasOne) {
  const LocalCluster cluster(1);
  const JobSpec spec = JobOfSums();
  const Client client(cluster.Options(Transport::kShm), spec, Filled(spec, 1));
  const auto finish = [&](float gradient) {
    PushAll(client, kOwnState, 9);
    Must(client->Push({{Source(kSmall, {gradient})}}, {}));
    Commit commit = SumsCommit();
    commit.max_norm = 3;
    return client.Finish(1, commit);
  };
  PushAll(client, kAssigned, 7);
  EXPECT_TRUE(Mentions(finish(2).reason, "no trainer has run the optimizer for 'assigned'"));
  const int64_t first = Must(client->Chunks(kAssigned)).front().elements;
  Must(
      client->Push({{Source(kAssigned, Floats(first, 7), Box{{0}, {first}})}}, {.replaces = true}));
  EXPECT_EQ(finish(2).outcome, Outcome::kVoid);
  PushAll(client, kAssigned, 7, /*replaces=*/true);
  EXPECT_EQ(finish(INFINITY).outcome, Outcome::kSkipped);
  EXPECT_TRUE(client.Fetch("master") == Filled(spec, 1));

  // A result is no gradient, so it has no part in the norm, and others are not clipped for it.
  PushAll(client, kAssigned, 7, /*replaces=*/true);
  EXPECT_EQ(finish(2).grad_norm, 2);
  EXPECT_TRUE(client.Fetch("master") == (Tensors{All(1), All(1), All(1), All(7), All(9), {3}}));
}

TEST(ResultsTest, ReachCopiesThatAreMadeAfterAFailover) {
  LocalCluster cluster(3);
  TrainerOptions options = cluster.Options(Transport::kShm);
  options.address = cluster.daemons.front()->address().ToString();
  options.replicas = 2;
  const Client client(options, JobOfSums());
  float value = 0;
  const auto step = [&] {
    PushAll(client, kAssigned, ++value, /*replaces=*/true);
    PushAll(client, kOwnState, -value);
    EXPECT_EQ(client.Finish(1, SumsCommit()).outcome, Outcome::kApplied);
  };
  while (cluster.daemons.size() > 1) {
    ASSERT_TRUE(Eventually([&] {
      step();
      return cluster.Status().jobs(0).copies() == 2;
    }));
    cluster.daemons.pop_back();
    ASSERT_TRUE(Eventually([&] { return client->state().is_cut_off; }));
    ASSERT_OK(client->Rejoin());
    EXPECT_TRUE(Slot(client, kAssigned) == All(value));
    EXPECT_TRUE(Slot(client, kOwnState) == All(-value));
  }
}

TEST(VoidNormTest, TheWeightsCanBeFetchedThoughTheDecisionHasMovedThem) {
  const LocalCluster cluster(2);
  const JobSpec spec = JobOfSums();
  const Client client(cluster.Options(Transport::kShm), spec, Filled(spec, 1));
  ASSERT_OK(cluster.Drain(1));
  client->Abandon("the test wants a void attempt");
  Must(client->Seal(1, std::nullopt));
  ASSERT_FALSE(Must(client->AwaitNorm()).has_value());
  ASSERT_TRUE(Eventually([&] { return cluster.Status().jobs(0).shards_size() == 1; }));
  EXPECT_TRUE(client.Fetch("master") == Filled(spec, 1));
  EXPECT_TRUE(Must(client->AwaitDecision()).moved);
  EXPECT_EQ(client.Finish(1, SumsCommit()).outcome, Outcome::kApplied);
}

class AddedSlotTest : public GpuFixture, public testing::WithParamInterface<Tier> {};

TEST_P(AddedSlotTest, StartsAsZerosAndLeavesTheOthersAndTheWrittenCount) {
  const ScratchDirectory scratch;
  server::DaemonOptions daemon = DaemonOn(On({0}));
  daemon.nvme_dirs = {scratch / "disk"};
  const LocalCluster cluster(1, daemon);
  TrainerOptions options = cluster.Options(Transport::kShm);
  options.tier = GetParam();
  const JobSpec before{{{"t", {kSumElements}}}, {"rmsprop", {"square_avg", "grad_avg"}}};
  const Client client(options, before);
  const auto put = [&](uint32_t id) { return client->Put(Source(id, All(3)), "grad_avg"); };
  ASSERT_OK(client->Write(std::array{0U}, put, {.update_counts = {{0, 7}}}));

  JobSpec after = before;
  after.rule.slots = {"square_avg", "momentum_buffer", "grad_avg"};
  ASSERT_OK(client->Amend(after, std::array{0}));
  EXPECT_TRUE(Slot(client, 0, "grad_avg") == All(3));
  EXPECT_TRUE(Slot(client, 0, "momentum_buffer") == All(0));
  EXPECT_EQ(client->admission().update_counts, std::vector<uint64_t>{7});
  EXPECT_FAILS(client->Amend(before, std::array{0}), kInvalidArgument, "only gain slots");

  // Another rule starts afresh, even in a slot of the same name.
  ASSERT_OK(client->Write(std::array{0U}, [&](uint32_t id) {
    return client->Put(Source(id, All(3)), "momentum_buffer");
  }));
  after.rule = {"sgd", {"momentum_buffer"}};
  ASSERT_OK(client->Amend(after, std::array{0}));
  EXPECT_TRUE(Slot(client, 0, "momentum_buffer") == All(0));
  EXPECT_EQ(client->admission().update_counts, std::vector<uint64_t>{0});
}

INSTANTIATE_TEST_SUITE_P(Tiers, AddedSlotTest,
                         testing::Values(Tier::kCpu, Tier::kNvme, Tier::kGpu));

}  // namespace
}  // namespace zerod::test
