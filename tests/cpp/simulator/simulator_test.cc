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

// Returns what went wrong, or an empty string.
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
  // The rarest situations need more seeds than the sanitizers leave time for.
  for (const char* phrase :
       {"the next coordinator finishes a decision", "a shard is saved with its sums",
        "a draft completes a record", "a step takes a lost member's buffer"}) {
    EXPECT_TRUE(coverage[phrase] > 0 || seeds < 2000) << phrase;
  }
  for (const char* phrase : kLogPhrases) EXPECT_GT(coverage[phrase], 0) << phrase;
  for (const char* phrase : {"a stale frame is refused",
                             "a repeated push is refused",
                             "a shard is read from its file",
                             "a shard is saved without a coordinator",
                             "a file outlasts its stamp",
                             "the coordinator is deposed",
                             "etcd loses writes",
                             "a team is admitted",
                             "a team takes a step",
                             "a rank is dropped with its teammate",
                             "a rank seals in vain without its teammate",
                             "a step passes over a later member's buffer",
                             "a snapshot outlasts its step",
                             "a move ends a snapshot",
                             "an amendment ends a snapshot",
                             "a reader gets its save",
                             "an amendment adds a tensor",
                             "a load takes a live job back",
                             "sums are revised",
                             "sums are replaced",
                             "a step uses kept sums",
                             "an attempt restarts",
                             "a member alone takes its seal back"}) {
    EXPECT_GT(coverage[phrase], 0) << phrase;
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

constexpr const char* kWrongValue = "differs from the oracle's";

// Only failures with the given text count, and not the refusals that a mutant may also cause. Many
// seeds have no teams, readers or amendments, so it tries more until enough have failed.
void ExpectCaught(Mutation mutation, const std::string& text = kWrongValue,
                  uint64_t most_seeds = 40) {
  constexpr int kEnough = 4;
  Coverage coverage;
  int caught = 0;
  uint64_t seeds = 0;
  while (caught < kEnough && seeds < most_seeds) {
    if (Mentions(Simulate(++seeds, {.mutation = mutation}, coverage), text)) ++caught;
  }
  std::cout << "caught in " << caught << " of " << seeds << " seeds\n";
  EXPECT_EQ(caught, kEnough) << text;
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
TEST(SimulatorTest, CatchesRanksBeingAdmittedAlone) {
  ExpectCaught(Mutation::kIgnoresTeams, "was admitted without the rest", 400);
}
TEST(SimulatorTest, CatchesRanksSteppingAlone) {
  ExpectCaught(Mutation::kIgnoresTeams, "takes a step without the rest", 400);
}
TEST(SimulatorTest, CatchesTheWrongMembersBuffers) {
  ExpectCaught(Mutation::kTakesAnothersBuffers);
}
TEST(SimulatorTest, CatchesSnapshotsThatChange) {
  ExpectCaught(Mutation::kServesReadersLiveState, kWrongValue, 400);
}
TEST(SimulatorTest, CatchesAmendmentsThatLoseCounts) {
  ExpectCaught(Mutation::kAmendsWithoutCounts, kWrongValue, 400);
}
TEST(SimulatorTest, CatchesLoadsWithoutSlots) {
  ExpectCaught(Mutation::kLoadsWithoutSlots, kWrongValue, 400);
}
TEST(SimulatorTest, CatchesRevisionsBeingSkipped) {
  ExpectCaught(Mutation::kSkipsRevisions, kWrongValue, 400);
}
TEST(SimulatorTest, CatchesKeptSumsBeingDropped) {
  ExpectCaught(Mutation::kDropsKeptSums, kWrongValue, 400);
}

}  // namespace
}  // namespace zerod::test::sim
