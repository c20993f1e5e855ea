// The phases of a trainer's step, without a coordinator.
#include "client/step.h"

#include "tests/cpp/checks.h"

namespace zerod::test {
namespace {

class StepTest : public testing::Test {
 protected:
  using Phase = client::Phase;

  StepTest() { step_.set_has_weights(true); }

  client::Step step_;
};

TEST_F(StepTest, EachPhaseNamesTheCallThatItWaitsFor) {
  EXPECT_FAILS(step_.Expect(Phase::kAwaitingNorm, "X"), kFailedPrecondition, "before Seal");
  step_.NoteSeal(/*has_commit=*/false);
  EXPECT_FAILS(step_.ExpectWeights("X"), kFailedPrecondition, "before AwaitNorm");
  step_.NoteNorm();
  EXPECT_FAILS(step_.ExpectWeights("X"), kFailedPrecondition, "before SendCommit");
  step_.NoteCommit();
  EXPECT_FAILS(step_.ExpectWeights("X"), kFailedPrecondition, "before AwaitDecision");
  step_.NoteDecision({.step = 7});
  EXPECT_EQ(step_.TakeDecision().step, 7U);
  EXPECT_OK(step_.ExpectWeights("X"));
}

TEST_F(StepTest, ADecisionInPlaceOfTheNormNeedsNoCommit) {
  step_.NoteSeal(/*has_commit=*/false);
  step_.NoteDecision({});
  EXPECT_FAILS(step_.Expect(Phase::kCommitting, "X"), kFailedPrecondition, "before AwaitDecision");
  EXPECT_OK(step_.Expect(Phase::kAwaitingDecision, "X"));
}

TEST_F(StepTest, AReopenedStepCountsAsPushedUnlessItRestarts) {
  for (const bool restarts : {false, true}) {
    step_.NoteSeal(/*has_commit=*/false);
    EXPECT_FAILS(step_.ExpectReadable("X"), kFailedPrecondition, "before AwaitNorm");
    step_.NoteNorm();
    EXPECT_OK(step_.ExpectReadable("X"));
    step_.NoteReopen();
    EXPECT_FAILS(step_.ExpectReadable("X"), kFailedPrecondition, "Reopen is repeated");
    step_.NoteReopened(restarts);
    EXPECT_OK(step_.ExpectWeights("X"));
    EXPECT_EQ(step_.has_pushed(), !restarts);
  }
}

TEST_F(StepTest, AbandoningAVoidAttemptSparesTheNext) {
  step_.NoteSeal(/*has_commit=*/false);
  step_.NoteNorm();
  step_.Abandon("an edit failed");
  step_.NoteReopen();
  step_.NoteDecision({});
  step_.TakeDecision();
  EXPECT_EQ(step_.abandon_reason(), "");
}

TEST_F(StepTest, TheFirstPushOfEachAttemptHasANewHeader) {
  EXPECT_TRUE(step_.NotePush({}));
  EXPECT_FALSE(step_.NotePush({}));
  EXPECT_TRUE(step_.NotePush({.weight = 2}));
  step_.BeginWrite();
  step_.EndWrite(/*is_new_attempt=*/true);
  EXPECT_FALSE(step_.has_pushed());
  EXPECT_TRUE(step_.NotePush({.weight = 2}));
}

TEST_F(StepTest, OnlyAResumedStepStaysAbandoned) {
  step_.Abandon("first");
  step_.Abandon("second");
  step_.Restart(/*resumes=*/true);
  EXPECT_EQ(step_.abandon_reason(), "first");
  step_.Restart(/*resumes=*/false);
  EXPECT_EQ(step_.abandon_reason(), "");
}

TEST_F(StepTest, AStepThatIsBehindKeepsItsPhaseThroughARejoinAndARollback) {
  step_.NoteSeal(/*has_commit=*/true);
  step_.FallBehind(/*was_sent_away=*/true);
  step_.Restart(/*resumes=*/false);
  EXPECT_OK(step_.ExpectWeights("Load"));
  step_.BeginWrite();
  step_.CancelWrite(Phase::kLoadCancelled);
  step_.FallBehind(/*was_sent_away=*/false);
  step_.Restart(/*resumes=*/false);
  step_.Abandon("it must not void the next step too");
  EXPECT_EQ(step_.phase(), Phase::kAwaitingDecision);
  EXPECT_TRUE(step_.fell_behind_at_stop());
  step_.CatchUp();
  EXPECT_EQ(step_.phase(), Phase::kComputing);
  EXPECT_EQ(step_.abandon_reason(), "");
}

}  // namespace
}  // namespace zerod::test
