// The parts of a job that decide its steps and keep account of them, each without the job.
#include <gtest/gtest.h>

#include <limits>
#include <set>

#include "common/messages.h"
#include "server/coordinator/job/attempt.h"
#include "server/coordinator/job/save_history.h"
#include "server/coordinator/job/scrubber.h"
#include "server/coordinator/job/step_clock.h"
#include "server/coordinator/job/verdict.h"
#include "tests/cpp/server/job_parts_fixture.h"

namespace zerod::test {
namespace {

class AttemptAloneTest : public JobComponentsTest {
 protected:
  AttemptAloneTest() {
    PlaceAndWrite();
    attempt_.Next();  // This opens the first attempt, which has the number 1.
  }

  void Seal(server::Trainer& member) {
    v1::Seal seal;
    seal.set_weight(1);
    *seal.mutable_commit() = CommitOf();
    Must(attempt_.OnSeal(member, seal, absl::ZeroDuration()));
  }

  server::Attempt attempt_{common_};
};

TEST_F(AttemptAloneTest, AVoidAttemptKeepsItsFirstReasonAndIsNeitherMeasuredNorCounted) {
  Seal(AddMember(11));
  attempt_.MarkVoid("first", absl::OkStatus(), TensorSet(SetOf({0})));
  attempt_.MarkVoid("second", absl::InvalidArgumentError("wrong"), TensorSet(SetOf({2})));
  EXPECT_FALSE(attempt_.Measure());
  const v1::Decision decision = attempt_.Conclude(attempt_.VoidVerdict(), 1);
  EXPECT_EQ(decision.outcome(), v1::OUTCOME_VOID);
  EXPECT_EQ(decision.reason(), "first");
  EXPECT_FAILS(FromProto(decision.error()), kInvalidArgument, "wrong");
  EXPECT_EQ(IdsOf(decision.changed()), (Ids{0, 2}));
  EXPECT_EQ(Commands(), (Lines{"1 roster", "2 roster"}));
  EXPECT_EQ(ledger_.state().progress.step(), 0U);
  EXPECT_EQ(ledger_.state().stamp.attempt(), 2U);
  EXPECT_FALSE(attempt_.RosterCommand().roster().is_void());
}

TEST_F(AttemptAloneTest, WhenPushesTakeTurnsAVoidAttemptStaysVoidAndReleasesThemOnce) {
  server::Trainer& member = AddMember(11);
  attempt_.MarkVoid("a trainer was lost");
  attempt_.ClearVoid();
  EXPECT_FALSE(attempt_.RosterCommand().roster().is_void());

  member.deterministic = true;
  attempt_.ReleaseTurns();
  EXPECT_EQ(Commands(), Lines{});
  attempt_.MarkVoid("a trainer was lost");
  attempt_.ClearVoid();
  EXPECT_TRUE(attempt_.RosterCommand().roster().is_void());
  attempt_.ReleaseTurns();
  attempt_.ReleaseTurns();
  EXPECT_EQ(Commands(), (Lines{"1 roster", "2 roster"}));
}

TEST_F(AttemptAloneTest, OnlyAShardThatCouldNotForwardItsSumsIsAskedAgain) {
  Seal(AddMember(11));
  ASSERT_TRUE(attempt_.Measure());
  EXPECT_EQ(Commands(), (Lines{"1 measure", "2 measure"}));
  v1::Measurement unforwarded;
  *unforwarded.mutable_unforwarded() = ToProto(absl::UnavailableError("no route"));
  ASSERT_OK(attempt_.OnMeasurement(0, MeasurementOf(36, {0})));
  ASSERT_OK(attempt_.OnMeasurement(1, unforwarded));
  EXPECT_FALSE(shards_.have_all_answered());
  EXPECT_EQ(attempt_.ForwardingError(1), "no route");
  attempt_.RetryMeasure();
  attempt_.RetryMeasure();
  EXPECT_EQ(Commands(), Lines{"2 measure"});
  ASSERT_OK(attempt_.OnMeasurement(1, MeasurementOf(64, {1})));
  EXPECT_TRUE(shards_.have_all_answered());
  EXPECT_FALSE(attempt_.ForwardingError(1).has_value());
}

TEST_F(AttemptAloneTest, AnUpdateNamesTheAttemptOfItsSumsAndHasTheStampOfTheNext) {
  Seal(AddMember(11));
  ASSERT_TRUE(attempt_.Measure());
  const uint64_t measured = ledger_.state().stamp.attempt();
  const server::Verdict verdict{.outcome = v1::OUTCOME_APPLIED,
                                .sum_factor = 1,
                                .changed = TensorSet(SetOf({1})),
                                .commit = CommitOf()};
  EXPECT_EQ(attempt_.Conclude(verdict, 1).step(), 1U);
  const v1::DaemonCommand command = CommandsOf(outbox_).back().second;
  ASSERT_TRUE(command.has_update());
  EXPECT_EQ(command.update().attempt(), measured);
  EXPECT_EQ(command.stamp().attempt(), measured + 1);
  EXPECT_EQ(IdsOf(command.update().tensors()), Ids{1});
  EXPECT_EQ(ledger_.state().update_counts, (std::vector<uint64_t>{0, 1, 0}));
}

class TallyTest : public testing::Test {
 protected:
  // Returns the measurement of one tensor by a shard that measures by tensor.
  static v1::Measurement ByTensor(uint32_t tensor, float squares) {
    v1::Measurement measurement = MeasurementOf(squares, {tensor});
    v1::Measurement::OfTensor& own = *measurement.add_of_tensors();
    own.set_tensor(tensor);
    *own.mutable_sum_of_squares() = measurement.sum_of_squares();
    return measurement;
  }

  const Layout layout_ = SetupOn({}).layout;
  server::Tally tally_{/*weight=*/2};
};

TEST_F(TallyTest, TheMeanGradientIsClippedOnlyIfItsNormExceedsTheLimit) {
  ASSERT_OK(tally_.Add(layout_, MeasurementOf(36, {0})));
  ASSERT_OK(tally_.Add(layout_, MeasurementOf(64, {0, 1})));
  const server::Verdict clipped = tally_.Judge(layout_, /*max_norm=*/1);
  EXPECT_EQ(clipped.outcome, v1::OUTCOME_APPLIED);
  EXPECT_EQ(clipped.grad_norm, 5);
  EXPECT_NEAR(clipped.sum_factor, 0.1, 1e-6);
  EXPECT_EQ(clipped.changed.Ids(), (Ids{0, 1}));
  EXPECT_EQ(tally_.Judge(layout_, /*max_norm=*/6).sum_factor, 0.5);
  EXPECT_EQ(tally_.Judge(layout_, /*max_norm=*/0).sum_factor, 0.5);
}

TEST_F(TallyTest, AValueThatIsNotFiniteSkipsTheStepAndOnlyBuffersChange) {
  ASSERT_OK(tally_.Add(layout_, MeasurementOf(36, {0, 1, 2}, /*not_finite=*/{1})));
  EXPECT_EQ(tally_.Norms(layout_).grad_norm(), std::numeric_limits<double>::infinity());
  const server::Verdict verdict = tally_.Judge(layout_, /*max_norm=*/0);
  EXPECT_EQ(verdict.outcome, v1::OUTCOME_SKIPPED);
  EXPECT_EQ(verdict.reason, "t1");
  EXPECT_EQ(verdict.changed.Ids(), Ids{2});
}

TEST_F(TallyTest, TheNormHasTheScriptsFactorsAndLeavesOutTheSumsThatAreKept) {
  ASSERT_OK(tally_.Add(layout_, ByTensor(0, 36)));
  ASSERT_OK(tally_.Add(layout_, ByTensor(1, 64)));
  v1::GradientUse use;
  use.add_factors(0.5);
  *use.mutable_kept() = SetOf({1});
  const server::Verdict verdict = tally_.Judge(layout_, /*max_norm=*/0, &use);
  EXPECT_EQ(verdict.grad_norm, 1.5);
  EXPECT_EQ(verdict.changed.Ids(), Ids{0});
  EXPECT_EQ(verdict.kept.Ids(), Ids{1});
}

TEST_F(TallyTest, AMeasurementOfATensorThatIsUnknownOrWasNotPushedIsRefused) {
  EXPECT_FAILS(tally_.Add(layout_, MeasurementOf(1, {3})), kInvalidArgument, "malformed");
  v1::Measurement unpushed = ByTensor(0, 1);
  *unpushed.mutable_pushed() = SetOf({1});
  EXPECT_FAILS(tally_.Add(layout_, unpushed), kInvalidArgument, "malformed");
}

class ScrubberTest : public testing::Test {
 protected:
  absl::Status Report(size_t shard, uint64_t chunk, uint64_t value) {
    v1::Measurement measurement;
    v1::Measurement::Checksum& checksum = *measurement.add_checksums();
    checksum.set_chunk(chunk);
    checksum.set_value(value);
    return scrubber_.Add(setup_, shard, measurement);
  }

  const server::JobSetup setup_ = SetupOn({1, 2, 3});
  server::Scrubber scrubber_;
};

TEST_F(ScrubberTest, EveryChunkIsNamedWithinARoundAndOnlyAFewAtEachStep) {
  constexpr uint64_t kRound = server::Scrubber::kStepsPerRound;
  for (const int64_t chunks : {1, 255, 256, 257, 1000}) {
    SCOPED_TRACE(chunks);
    const Layout layout = Must(Layout::Create(Spec({{{2 * chunks}, 2}})));
    ASSERT_EQ(layout.chunks(), chunks);
    std::set<uint64_t> named;
    for (uint64_t step = 77; step < 77 + kRound; ++step) {
      const v1::Measure measure = scrubber_.Next(layout, step);
      ASSERT_LE(measure.chunks(), chunks / kRound + 1);
      for (uint64_t i = 0; i < measure.chunks(); ++i) named.insert(measure.first_chunk() + i);
    }
    ASSERT_EQ(std::ssize(named), chunks);
    EXPECT_EQ(*named.rbegin(), static_cast<uint64_t>(chunks - 1));
  }
}

TEST_F(ScrubberTest, CopiesThatDifferAreReportedOnceWithTheirTensorAndDaemons) {
  ASSERT_EQ(scrubber_.Next(setup_.layout, 5).first_chunk(), 5U);
  ASSERT_OK(Report(0, 5, 111));
  const absl::Status damage = Report(1, 5, 222);
  EXPECT_FAILS(damage, kDataLoss, "chunk 1 of 't1'");
  EXPECT_FAILS(damage, kDataLoss, "daemon unix:d1 and daemon unix:d2");
  EXPECT_OK(Report(2, 5, 333));
  EXPECT_EQ(scrubber_.mismatches(), 1U);
}

TEST_F(ScrubberTest, OnlyTheNamedChunksOfOneMeasurementAreCompared) {
  scrubber_.Next(setup_.layout, 5);
  for (const uint64_t other : {4, 6}) {
    EXPECT_OK(Report(0, other, 111));
    EXPECT_OK(Report(1, other, 222));
  }
  EXPECT_OK(Report(0, 5, 111));
  scrubber_.Next(setup_.layout, 5);
  EXPECT_OK(Report(0, 5, 222));
  EXPECT_OK(Report(1, 5, 222));
}

class StepClockTest : public testing::Test {
 protected:
  using Clock = server::StepClock;

  v1::JobStatus Status(int now_s) const {
    v1::JobStatus status;
    clock_.Describe(status, absl::Seconds(now_s));
    return status;
  }

  Clock clock_{absl::ZeroDuration()};
};

TEST_F(StepClockTest, AStepsTimeIsDividedAmongItsPhasesAndTheSlowestUpdateIsNoComputing) {
  clock_.Enter(Clock::kCompute, absl::Seconds(100));
  EXPECT_EQ(clock_.NoteSeal(absl::Seconds(110)), absl::ZeroDuration());
  EXPECT_EQ(clock_.NoteSeal(absl::Seconds(114)), absl::Seconds(4));
  clock_.Enter(Clock::kMeasure, absl::Seconds(114));
  clock_.NoteUpdate(3);
  clock_.NoteUpdate(1);
  clock_.Enter(Clock::kCommit, absl::Seconds(116));
  clock_.Conclude(v1::OUTCOME_APPLIED, /*had_members=*/true, absl::Seconds(117));
  const v1::StepTimes times = Status(117).last_step();
  EXPECT_EQ(times.update_s(), 3);
  EXPECT_EQ(times.compute_s(), 7);
  EXPECT_EQ(times.straggle_s(), 4);
  EXPECT_EQ(times.measure_s(), 2);
  EXPECT_EQ(times.commit_s(), 1);
  EXPECT_EQ(times.other_s(), 0);
}

TEST_F(StepClockTest, AVoidAttemptAddsToTheTotalsButIsNotTheLastStep) {
  clock_.Enter(Clock::kCompute, absl::Seconds(0));
  clock_.Conclude(v1::OUTCOME_SKIPPED, /*had_members=*/true, absl::Seconds(2));
  clock_.Enter(Clock::kCompute, absl::Seconds(2));
  clock_.Conclude(v1::OUTCOME_VOID, /*had_members=*/true, absl::Seconds(7));
  clock_.Conclude(v1::OUTCOME_VOID, /*had_members=*/false, absl::Seconds(9));
  const v1::JobStatus status = Status(9);
  EXPECT_EQ(status.last_step().compute_s(), 2);
  EXPECT_EQ(status.all_steps().compute_s(), 7);
  EXPECT_EQ(status.applied_attempts(), 0U);
  EXPECT_EQ(status.skipped_attempts(), 1U);
  EXPECT_EQ(status.void_attempts(), 1U);
}

TEST_F(StepClockTest, ACheckpointsAgeCountsFromWhenItWasFirstNoted) {
  clock_.NoteSaves(0, absl::Seconds(3));
  EXPECT_EQ(Status(4).checkpoint_age_s(), 4);
  clock_.NoteSaves(1, absl::Seconds(5));
  clock_.NoteSaves(1, absl::Seconds(8));
  EXPECT_EQ(Status(9).checkpoint_age_s(), 4);
}

class SaveHistoryTest : public testing::Test {
 protected:
  server::Outbox outbox_;
  server::SaveHistory saves_{"job", outbox_};
};

TEST_F(SaveHistoryTest, OnlyAWholeCheckpointThatWasPublishedIsRestorable) {
  saves_.Add({.request = {.path = "/whole"}}, absl::OkStatus());
  saves_.Add({.request = {.path = "/partial", .without_frozen = true}}, absl::OkStatus());
  saves_.Add({.request = {.path = "/other"}, .has_other_tensors = true}, absl::OkStatus());
  saves_.Add({.request = {.path = "/failed"}}, absl::InternalError("disk full"));
  EXPECT_EQ(saves_.TakeRestorable(), "/whole");
  EXPECT_FALSE(saves_.TakeRestorable().has_value());
  EXPECT_EQ(saves_.last_checkpoint(), "/other");
  EXPECT_EQ(saves_.published(), 3U);
}

TEST_F(SaveHistoryTest, ALateMemberFindsTheLastSaveOfItsCheckpointThatMembersAskedFor) {
  const server::SaveRequest asked{.step = 3, .path = "/a", .members = {1}};
  saves_.Add({.request = asked}, absl::OkStatus());
  saves_.Add({.request = asked}, absl::InternalError("disk full"));
  saves_.Add({.request = {.step = 3, .path = "/a"}}, absl::OkStatus());
  const server::SaveHistory::Entry* const found =
      saves_.Find({.step = 3, .path = "/a", .members = {2}});
  ASSERT_NE(found, nullptr);
  EXPECT_FAILS(found->status, kInternal, "disk full");
  EXPECT_EQ(saves_.Find({.step = 4, .path = "/a", .members = {2}}), nullptr);
}

TEST_F(SaveHistoryTest, OnlyAPeriodicSavesFailureIsAWarningAndItIsGivenOnce) {
  saves_.Add({.request = {.path = "/asked"}}, absl::InternalError("disk full"));
  EXPECT_EQ(saves_.TakeWarning(), "");
  saves_.Add({.request = {.path = "/due"}, .was_periodic = true}, absl::InternalError("disk full"));
  EXPECT_TRUE(Mentions(saves_.TakeWarning(), "cannot save /due"));
  EXPECT_EQ(saves_.TakeWarning(), "");
  EXPECT_FAILS(saves_.last_periodic(), kInternal, "disk full");
  saves_.ForgetPeriodicError();
  EXPECT_OK(saves_.last_periodic());
}

TEST_F(SaveHistoryTest, TheSameFailureToPruneWarnsAgainOnlyAfterASuccess) {
  saves_.NotePruning("busy");
  EXPECT_TRUE(Mentions(saves_.TakeWarning(), "busy"));
  saves_.NotePruning("busy");
  EXPECT_EQ(saves_.TakeWarning(), "");
  saves_.NotePruning("");
  saves_.NotePruning("busy");
  EXPECT_TRUE(Mentions(saves_.TakeWarning(), "busy"));
}

}  // namespace
}  // namespace zerod::test
