// A job whose groups have different rules, compared with one job for each rule.
#include <gtest/gtest.h>

#include "tests/cpp/end_to_end/gpu_cluster.h"
#include "tests/cpp/scratch_directory.h"

namespace zerod::test {
namespace {

// Slots of one name are at different places in these rules.
std::vector<std::pair<RuleSpec, Hyperparameters>> RulesOfGroups() {
  return {{{"sgd", {}}, Sgd{.lr = 0.1}},
          {{"lamb"}, Lamb{.lr = 0.1, .weight_decay = 0.1}},
          {{"sgd", {"momentum_buffer"}}, Sgd{.lr = 0.1, .momentum = 0.5}},
          {{"adagrad", {"sum"}}, Adagrad{}},
          {{"lion", {"exp_avg"}}, Lion{}},
          {{"adam"}, Adam{.lr = 0.1}},
          {{"rmsprop", {"square_avg", "momentum_buffer"}}, RmsProp{.momentum = 0.5}}};
}

// Each group has a small tensor, which shares a batch with the others', and one of two chunks.
JobSpec JobOfGroups(int64_t large_elements = 270'000) {
  JobSpec spec{.groups = static_cast<uint32_t>(RulesOfGroups().size())};
  for (const auto& [rule, values] : RulesOfGroups()) spec.group_rules.push_back(rule);
  for (uint32_t id = 0; id < 2 * spec.groups; ++id) {
    spec.tensors.push_back({.name = "t" + std::to_string(id),
                            .shape = {id < spec.groups ? 5 : large_elements},
                            .group = id % spec.groups});
  }
  return spec;
}

// Each group gets its own values, unless `only` names the group whose values all get.
void TakeSteps(const Client& client, const JobSpec& spec, int first, int end,
               std::optional<size_t> only = std::nullopt) {
  Commit commit;
  for (size_t group = 0; group < spec.groups; ++group) {
    commit.groups.push_back(RulesOfGroups()[only.value_or(group)].second);
  }
  for (int step = first; step < end; ++step) {
    client.Push(Pattern(spec, step + 1));
    ASSERT_EQ(client.Finish(1, commit).outcome, Outcome::kApplied);
  }
}

// Returns the weights that each tensor has in a job whose only rule is that of the tensor's group.
Tensors TrainedApart(const JobSpec& mixed, int steps) {
  const LocalCluster cluster(1);
  Tensors weights(mixed.tensors.size());
  for (uint32_t group = 0; group < mixed.groups; ++group) {
    const JobSpec spec{mixed.tensors, mixed.group_rules[group], mixed.groups};
    TrainerOptions options = cluster.Options(Transport::kShm);
    options.job = "apart" + std::to_string(group);
    options.ephemeral = true;
    const Client client(options, spec, Pattern(spec, 0));
    TakeSteps(client, spec, 0, steps, group);
    const Tensors all = client.Fetch();
    for (size_t id = group; id < all.size(); id += mixed.groups) weights[id] = all[id];
  }
  return weights;
}

class GroupRulesTest : public GpuFixture, public testing::WithParamInterface<Tier> {};

TEST_P(GroupRulesTest, EachGroupTrainsAsInAJobOfItsOwnThroughAMoveAndACheckpoint) {
  const JobSpec spec = JobOfGroups();
  const ScratchDirectory scratch;
  server::DaemonOptions daemon = DaemonOn(On({0}));
  daemon.nvme_dirs = {scratch / "disk"};
  // Daemons write the checkpoint under a root, and the trainer elsewhere.
  daemon.checkpoint_roots = {scratch / (GetParam() == Tier::kCpu ? "other" : "saved")};
  const LocalCluster cluster(2, daemon);
  TrainerOptions options = cluster.Options(Transport::kShm);
  options.tier = GetParam();
  const Client original(options, spec, Pattern(spec, 0));
  EXPECT_EQ(cluster.Status().jobs(0).rule(), "sgd+lamb+adagrad+lion+adam+rmsprop");
  TakeSteps(original, spec, 0, 1);
  ASSERT_OK(cluster.Drain(1));
  TakeSteps(original, spec, 1, 3);
  EXPECT_EQ(original->admission().shards.size(), 1U);
  ASSERT_OK(Must(original->StartSave({.directory = scratch / "saved"}))->Wait(30));

  options.job = "resumed";
  const Client resumed(options, spec);
  ASSERT_OK(Must(resumed->Load({.directory = scratch / "saved"})).error);
  const Tensors expected = TrainedApart(spec, 4);
  for (const Client* client : {&original, &resumed}) {
    TakeSteps(*client, spec, 3, 4);
    EXPECT_TRUE(client->Fetch() == expected);
  }
}

INSTANTIATE_TEST_SUITE_P(Tiers, GroupRulesTest,
                         testing::Values(Tier::kCpu, Tier::kNvme, Tier::kGpu));

TEST(GroupRulesRefusalTest, NoTensorTakesTheStateOfAnotherRule) {
  const JobSpec spec = JobOfGroups(7);
  JobSpec swapped = spec;
  std::swap(swapped.tensors[1].group,
            swapped.tensors[5].group);  // Their slots have the same names.
  const ScratchDirectory scratch;
  const LocalCluster cluster(1);
  TrainerOptions options = cluster.Options(Transport::kShm);
  const Client client(options, spec, Pattern(spec, 0));
  TakeSteps(client, spec, 0, 1);
  ASSERT_OK(Must(client->StartSave({.directory = scratch / "saved"}))->Wait(30));

  Floats values(5);
  EXPECT_FAILS(client->Fetch({{Target(3, values)}}, "exp_avg"), kInvalidArgument,
               "'t3' has no slot 'exp_avg'; its rule is adagrad (sum)");
  std::vector<int32_t> sources(spec.tensors.size());
  std::iota(sources.begin(), sources.end(), 0);
  const auto moment = [&] {
    Floats own(std::reduce(spec.tensors[1].shape.begin(), spec.tensors[1].shape.end(), int64_t{1},
                           std::multiplies()));
    Must(client->Fetch({{Target(1, own)}}, "exp_avg"));
    return own;
  };
  const Floats zeros(moment().size());
  EXPECT_NE(moment(), zeros);
  ASSERT_OK(client->Amend(swapped, sources));
  EXPECT_EQ(moment(), zeros);
  EXPECT_FAILS(client->Seal(1, Commit{std::vector<Hyperparameters>(spec.groups, Sgd{})}),
               kInvalidArgument, "parameter group 1");

  options.job = "swapped";
  const Client other(options, swapped);
  EXPECT_FAILS(Must(other->Load({.directory = scratch / "saved"})).error, kFailedPrecondition,
               "for 't1': its optimizer is lamb");
}

}  // namespace
}  // namespace zerod::test
