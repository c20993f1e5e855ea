// Random jobs through both tiers: amended, saved while they train, and resumed on another cluster.
#include "tests/cpp/end_to_end/local_cluster.h"
#include "tests/cpp/scratch_directory.h"
#include "tests/cpp/specs.h"

namespace zerod::test {
namespace {

JobSpec RandomJob(Dice& dice) {
  JobSpec spec{.tensors = {{"large", {2, dice.Between(1, 2), 270'000}}}};
  for (int64_t i = dice.Between(1, 12); i > 0; --i) {
    TensorSpec& tensor = spec.tensors.emplace_back(TensorSpec{.name = "t" + std::to_string(i)});
    for (int64_t rank = dice.Between(0, 3); rank > 0; --rank)
      tensor.shape.push_back(dice.Between(0, 50));
    if (dice.OneIn(3)) tensor.kind = dice.OneIn(2) ? TensorKind::kFrozen : TensorKind::kBuffer;
  }
  return spec;
}

Tensors RandomValues(const JobSpec& spec, Dice& dice) {
  Tensors tensors = Filled(spec, 0);
  for (Floats& values : tensors) {
    const int64_t phase = dice.Between(0, 1000);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<float>((i + phase) % 1009) - 500;
  }
  return tensors;
}

// Some tensors get no gradient, so that update counts differ.
void Step(const Client& client, const JobSpec& spec, uint64_t seed) {
  Dice dice(seed);
  Tensors gradients = RandomValues(spec, dice);
  for (size_t id = 0; id < gradients.size(); ++id) {
    if (spec.tensors[id].kind == TensorKind::kFrozen || dice.OneIn(4)) gradients[id].clear();
  }
  client.Push(gradients);
  ASSERT_EQ(client.Finish(1, {.groups = {Adam{.lr = 0.1}}, .max_norm = 1}).outcome,
            Outcome::kApplied);
}

class CheckpointsTest : public testing::TestWithParam<int> {};

TEST_P(CheckpointsTest, ASaveAndASnapshotHoldTheirStepAndResumeAnywhere) {
  const int seed = GetParam();
  Dice dice(seed);
  const JobSpec spec = RandomJob(dice);
  const ScratchDirectory scratch;
  const auto cluster_of = [&](bool by_daemons) {
    // With 56 MiB there is hardly room for copies or for a cache.
    return server::DaemonOptions{.memory_bytes = uint64_t{dice.OneIn(2) ? 56U : 256U} << 20,
                                 .nvme_dirs = {scratch / "a", scratch / "b"},
                                 .checkpoint_roots = {scratch / (by_daemons ? "saved" : "other")}};
  };
  const LocalCluster first(static_cast<int>(dice.Between(1, 3)), cluster_of(seed % 2 == 0));
  TrainerOptions options = first.Options(dice.OneIn(2) ? Transport::kShm : Transport::kGrpc);
  options.tier = seed / 2 % 2 == 0 ? Tier::kNvme : Tier::kCpu;
  const Client original(options, spec, RandomValues(spec, dice));
  for (int step = 0; step < 2; ++step) Step(original, spec, step);
  const Tensors weights = original.Fetch();

  const auto save =
      Must(original->StartSave({.directory = scratch / "saved", .user_state = "mine"}));
  Step(original, spec, 2);
  EXPECT_EQ(Must(save->Wait(30)), scratch / "saved/global_step2");

  const LocalCluster second(static_cast<int>(dice.Between(1, 3)), cluster_of(false));
  options.address = second.Options(Transport::kAuto).address;
  options.tier = options.tier == Tier::kCpu ? Tier::kNvme : Tier::kCpu;
  const Client resumed(options, spec);
  const Loaded loaded = Must(resumed->Load({.directory = scratch / "saved"}));
  ASSERT_OK(loaded.error);
  EXPECT_EQ(loaded.progress.step, 2U);
  EXPECT_EQ(loaded.user_state, "mine");

  const auto snapshot = Must(Snapshot::Open({.address = options.address, .job = options.job}));
  std::future<void> step = std::async(std::launch::async, [&] { Step(resumed, spec, 2); });
  Tensors read = Filled(spec, -1);
  for (uint32_t id = 0; id < read.size(); ++id)
    EXPECT_OK(snapshot->Fetch({{Target(id, read[id])}}));
  step.get();
  EXPECT_TRUE(snapshot->step() == 2 && read == weights);
  EXPECT_TRUE(resumed.Fetch() == original.Fetch());
}

TEST_P(CheckpointsTest, AnAmendedJobGoesOnLikeOneThatHadThoseTensorsFromTheStart) {
  Dice dice(GetParam());
  JobSpec before = RandomJob(dice);
  JobSpec after = before;
  std::vector<int32_t> sources(before.tensors.size());
  std::iota(sources.begin(), sources.end(), 0);
  for (TensorSpec& tensor : after.tensors) {
    if (tensor.kind == TensorKind::kFrozen) tensor.kind = TensorKind::kTrainable;
  }
  const int64_t added = dice.Between(0, static_cast<int64_t>(sources.size()));
  after.tensors.insert(after.tensors.begin() + added, {"added", {300'000}});
  sources.insert(sources.begin() + added, -1);
  const auto without_added = [&](Tensors tensors) {
    tensors.erase(tensors.begin() + added);
    return tensors;
  };

  const ScratchDirectory scratch;
  const LocalCluster cluster(static_cast<int>(dice.Between(1, 3)),
                             {.memory_bytes = uint64_t{256} << 20, .nvme_dirs = {scratch / "a"}});
  TrainerOptions options = cluster.Options(Transport::kShm);
  options.tier = GetParam() % 2 == 0 ? Tier::kNvme : Tier::kCpu;
  const Tensors initial = RandomValues(after, dice);
  Client amended(options, before, without_added(initial));
  options.job = "twin";
  const Client twin(options, after, initial);
  Tensors gradients = RandomValues(after, dice);
  for (size_t id = 0; id < sources.size(); ++id) {
    if (sources[id] < 0 || before.tensors[sources[id]].kind == TensorKind::kFrozen)
      gradients[id].clear();
  }
  amended.Push(without_added(gradients));
  twin.Push(gradients);
  EXPECT_FAILS(amended->Amend(after, sources), kFailedPrecondition, "after a Push");
  amended.Finish(1, {.groups = {Adam{.lr = 0.1}}});
  twin.Finish(1, {.groups = {Adam{.lr = 0.1}}});

  ASSERT_OK(amended->Amend(after, sources));
  amended.shapes = twin.shapes;
  ASSERT_OK(amended->Write(amended->admission().unwritten, [&](uint32_t id) {
    return amended->Put(Source(id, initial[id]), "master");
  }));
  Step(amended, after, 1);
  Step(twin, after, 1);
  for (const char* slot : {"", "master"}) EXPECT_EQ(amended.Fetch(slot), twin.Fetch(slot));
}

INSTANTIATE_TEST_SUITE_P(Seeds, CheckpointsTest, testing::Range(0, 8));

}  // namespace
}  // namespace zerod::test
