// The real coordinator and real shards under seeded faults. To replay one seed, with every event:
//
//   ZEROD_SIM_SEED=17 zerod_test --gtest_filter='SimulatorTest.Guarantees*'
//
// ZEROD_SIM_SEEDS=100000 runs more of them.
#include <cstdlib>

#include "tests/cpp/scratch_directory.h"
#include "tests/cpp/simulator/simulation.h"

namespace zerod::test::sim {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr uint64_t kSeeds = 200;
#else
constexpr uint64_t kSeeds = 2000;
#endif
// Syncing files takes longer than all the rest.
constexpr uint64_t kSeedsPerSeedWithFiles = 50;

std::optional<uint64_t> NumberFrom(const char* variable) {
  const char* const text = std::getenv(variable);
  return text == nullptr ? std::nullopt : std::optional<uint64_t>(std::stoull(text));
}

// What went wrong, if anything.
std::string Simulate(uint64_t seed, Options options, Coverage& coverage) {
  std::optional<ScratchDirectory> directory;
  if (seed % kSeedsPerSeedWithFiles == 0) options.state_prefix = directory.emplace() / "state";
  try {
    Simulation(seed, std::move(options), coverage).Run();
  } catch (const std::exception& failure) {
    return failure.what();
  }
  return "";
}

TEST(SimulatorTest, GuaranteesHoldUnderFaultsAndTrainingGoesOnAfterThem) {
  Coverage coverage;
  if (const std::optional<uint64_t> seed = NumberFrom("ZEROD_SIM_SEED")) {
    ASSERT_EQ(Simulate(*seed, {.traces = true}, coverage), "");
    return;
  }
  const uint64_t seeds = NumberFrom("ZEROD_SIM_SEEDS").value_or(kSeeds);
  int failures = 0;
  for (uint64_t seed = 0; seed < seeds && failures < 10; ++seed) {
    const std::string failure = Simulate(seed, {}, coverage);
    if (failure.empty()) continue;
    ++failures;
    ADD_FAILURE() << "ZEROD_SIM_SEED=" << seed << ": " << failure;
  }
  for (const auto& [what, count] : coverage) std::cout << count << "\t" << what << "\n";
  if (failures > 0 || seeds < kSeeds) return;
  // The rarest need more seeds than the sanitizers leave time for.
  for (const char* news : {"the next coordinator finishes a decision",
                           "a shard is saved with its sums", "a draft completes a record"}) {
    EXPECT_TRUE(coverage[news] > 0 || seeds < 2000) << news;
  }
  for (const char* news : kNews) EXPECT_GT(coverage[news], 0) << news;
  for (const char* news :
       {"a stale frame is refused", "a repeated push is refused", "a shard is read from its file",
        "a shard is saved without a coordinator", "a file outlasts its stamp",
        "the coordinator is deposed", "etcd loses writes"}) {
    EXPECT_GT(coverage[news], 0) << news;
  }
}

TEST(SimulatorTest, ASeedAlwaysTakesTheSameCourse) {
  const auto trace = [](uint64_t seed) {
    Coverage coverage;
    testing::internal::CaptureStdout();
    Simulate(seed, {.traces = true}, coverage);
    return testing::internal::GetCapturedStdout();
  };
  for (uint64_t seed = 0; seed < 3; ++seed) {
    const std::string first = trace(seed);
    EXPECT_TRUE(first == trace(seed)) << seed;
    EXPECT_FALSE(first == trace(seed + 1)) << seed;
  }
}

// Only wrong values count, and not the refusals that a mutant may also cause.
void ExpectCaught(Mutation mutation) {
  constexpr int kTries = 40;
  Coverage coverage;
  int caught = 0;
  for (uint64_t seed = 1; seed <= kTries; ++seed) {
    const std::string failure = Simulate(seed, {.mutation = mutation}, coverage);
    if (Mentions(failure, "differs from the oracle's")) ++caught;
  }
  std::cout << "caught in " << caught << " of " << kTries << " seeds\n";
  EXPECT_GE(caught, kTries / 10);
}

TEST(SimulatorTest, CatchesRepeatedPushesBeingAdded) {
  ExpectCaught(Mutation::kAddsRepeatedPushes);
}
TEST(SimulatorTest, CatchesSumsOutlivingTheirAttempt) { ExpectCaught(Mutation::kKeepsVoidSums); }
TEST(SimulatorTest, CatchesFramesOvertakingADecision) {
  ExpectCaught(Mutation::kServesEarlyFrames);
}
TEST(SimulatorTest, CatchesStalePushesBeingAdded) { ExpectCaught(Mutation::kServesStalePushes); }
TEST(SimulatorTest, CatchesBackupsWithoutTheSums) { ExpectCaught(Mutation::kDropsForwards); }

}  // namespace
}  // namespace zerod::test::sim
