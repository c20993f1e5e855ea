// The coordinator's part in reading, revising, keeping and replacing an attempt's sums.
#include <cmath>

#include "common/messages.h"
#include "server/coordinator/job/step_clock.h"
#include "tests/cpp/server/cluster_fixture.h"

namespace zerod::test {
namespace {

// Each pair has a tensor and its sum of squares.
v1::Measurement ByTensor(const std::map<uint32_t, float>& squares) {
  float total = 0;
  Ids pushed;
  for (const auto& [tensor, own] : squares) {
    total += own;
    pushed.push_back(tensor);
  }
  v1::Measurement measurement = MeasurementOf(total, pushed);
  for (const auto& [tensor, own] : squares) {
    v1::Measurement::OfTensor& added = *measurement.add_of_tensors();
    added.set_tensor(tensor);
    *added.mutable_sum_of_squares() = MeasurementOf(own, {}).sum_of_squares();
  }
  return measurement;
}

v1::Commit CommitWith(const std::vector<float>& factors, const Ids& ignored = {},
                      const Ids& kept = {}) {
  v1::Commit commit = CommitOf();
  commit.mutable_use()->mutable_factors()->Add(factors.begin(), factors.end());
  *commit.mutable_use()->mutable_ignored() = SetOf(ignored);
  *commit.mutable_use()->mutable_kept() = SetOf(kept);
  return commit;
}

v1::Reopen Clearing(const Ids& tensors) {
  v1::Reopen reopen;
  *reopen.mutable_revision()->mutable_cleared() = SetOf(tensors);
  return reopen;
}

class GradientUseTest : public ClusterFixture {
 protected:
  // The sums of t0 and t1 have the norms 6 and 8.
  void MeasureBoth() { Measure(ByTensor({{0, 20}}), ByTensor({{0, 16}, {1, 64}})); }

  v1::Norm AwaitNorms() {
    for (const PeerId trainer : trainers_) Seal(trainer, std::nullopt);
    MeasureBoth();
    EXPECT_TRUE(Next(second_).has_norm());
    return Next(first_).norm();
  }

  void Reopen(PeerId trainer, const v1::Reopen& reopen = {}) {
    v1::TrainerMessage message;
    *message.mutable_reopen() = reopen;
    Say(trainer, message);
  }

  void ReopenAll(const v1::Reopen& reopen = {}) {
    AwaitNorms();
    for (const PeerId trainer : trainers_) Reopen(trainer, reopen);
    for (const PeerId trainer : trainers_) EXPECT_TRUE(Next(trainer).has_reopened());
  }

  v1::Decision Decision() {
    EXPECT_TRUE(Next(second_).has_decision());
    return Next(first_).decision();
  }

  v1::Decision Step(const v1::Commit& commit = CommitOf()) {
    for (const PeerId trainer : trainers_) Seal(trainer, commit);
    MeasureBoth();
    return Decision();
  }

  void Hold(PeerId trainer) {
    v1::TrainerMessage message;
    message.mutable_hold();
    Say(trainer, message);
    EXPECT_TRUE(Next(trainer).has_held());
  }

  // Expects a stopping daemon to wait for one more step.
  void ExpectStopToWait() {
    v1::DaemonMessage message;
    message.set_stopping(true);
    message.set_patience_s(20);
    Say(daemons_[1], message);
    ASSERT_OK(End(first_));
    EXPECT_EQ(Step().outcome(), v1::OUTCOME_APPLIED);
    EXPECT_FAILS(End(first_), kUnavailable, "is stopping");
  }

  const std::vector<PeerId> trainers_ = Start(2);
  const PeerId first_ = trainers_[0];
  const PeerId second_ = trainers_[1];
};

TEST_F(GradientUseTest, TheNormComesWithThatOfEachTensor) {
  const v1::Norm norm = AwaitNorms();
  EXPECT_TRUE(LastCommand().measure().by_tensor());
  EXPECT_EQ(norm.grad_norm(), 5);
  EXPECT_EQ(norm.weight(), 2);
  EXPECT_EQ(IdsOf(norm.tensors()), (Ids{0, 1}));
  EXPECT_TRUE(std::ranges::equal(norm.tensor_norms(), std::array{3.0, 4.0}));
  EXPECT_TRUE(std::ranges::equal(norm.members(), std::array{1U, 2U}));
}

TEST_F(GradientUseTest, FactorsComeBeforeClippingAndAreSentOnlyIfTheyDiffer) {
  v1::Commit commit = CommitWith({4, 1.25});
  commit.set_max_norm(6.5);
  EXPECT_EQ(Step(commit).grad_norm(), 13);
  EXPECT_NEAR(LastCommand().update().sum_factor(), 0.25, 1e-6);
  EXPECT_TRUE(std::ranges::equal(LastCommand().update().factors(), std::array{4.0F, 1.25F}));

  EXPECT_EQ(Step(CommitWith({3, 3})).grad_norm(), 15);
  EXPECT_EQ(LastCommand().update().sum_factor(), 1.5);
  EXPECT_TRUE(LastCommand().update().factors().empty());
}

TEST_F(GradientUseTest, AFactorThatIsNotFiniteSkipsTheStepUnlessItsTensorIsIgnored) {
  EXPECT_EQ(Step(CommitWith({1, NAN})).outcome(), v1::OUTCOME_SKIPPED);
  const v1::Decision decision = Step(CommitWith({1, NAN}, /*ignored=*/{1}));
  EXPECT_EQ(decision.grad_norm(), 3);
  EXPECT_EQ(IdsOf(decision.changed()), Ids{0});
}

TEST_F(GradientUseTest, MembersMustUseAndReviseTheGradientAlike) {
  const auto expect_refusal = [&] {
    EXPECT_FAILS(FromProto(Decision().error()), kFailedPrecondition, "differently");
  };
  Seal(first_, CommitWith({2}));
  Seal(second_);
  MeasureBoth();
  expect_refusal();
  AwaitNorms();
  Reopen(first_, Clearing({0}));
  Reopen(second_, Clearing({1}));
  expect_refusal();
  AwaitNorms();
  Reopen(first_, Clearing({0}));
  Commit(second_);
  expect_refusal();
}

TEST_F(GradientUseTest, AMemberThatGoesOnAloneIsNamed) {
  v1::Reopen continuing;
  continuing.set_continues(true);
  AwaitNorms();
  Reopen(first_);
  Reopen(second_, continuing);
  const absl::Status error = FromProto(Decision().error());
  EXPECT_FAILS(error, kFailedPrecondition, "has gone on with another backward pass");
  EXPECT_TRUE(std::string(error.message()).starts_with("trainer 2 ")) << error;
}

TEST_F(GradientUseTest, MisplacedAndMalformedReopensAreRefused) {
  AwaitNorms();
  Reopen(first_, Clearing({2}));
  EXPECT_FAILS(End(first_), kInvalidArgument, "'t2' has no gradient");
  Reopen(second_);
  Reopen(second_);
  EXPECT_FAILS(End(second_), kFailedPrecondition, "out of order");
}

TEST_F(GradientUseTest, ARevisionHasAtMostOneEditForEachTensor) {
  AwaitNorms();
  v1::Reopen reopen = Clearing({0});
  *reopen.mutable_revision()->add_edits()->mutable_tensors() = SetOf({0});
  Reopen(first_, reopen);
  EXPECT_FAILS(End(first_), kInvalidArgument, "twice");
  for (int i = 0; i < 3; ++i) reopen.mutable_revision()->add_edits();
  Reopen(second_, reopen);
  EXPECT_FAILS(End(second_), kInvalidArgument, "too many edits");
}

TEST_F(GradientUseTest, ARevisionReachesTheShardsOnceUnderANewTerm) {
  const v1::JobStatus before = Job();
  ReopenAll(Clearing({1}));
  EXPECT_EQ(IdsOf(LastCommand().roster().revision().cleared()), Ids{1});
  EXPECT_EQ(LastCommand().stamp().term(), before.term() + 1);
  EXPECT_EQ(LastCommand().stamp().attempt(), before.attempt());
  EXPECT_EQ(Step().outcome(), v1::OUTCOME_APPLIED);
  EXPECT_FALSE(LastCommand().update().roster().has_revision());
}

TEST(ReopenedClockTest, TimeAfterAReopenIsNotBlamedOnStragglers) {
  server::StepClock clock(absl::ZeroDuration());
  clock.Enter(server::StepClock::kCompute, absl::Seconds(0));
  clock.NoteSeal(absl::Seconds(1));
  clock.Enter(server::StepClock::kCommit, absl::Seconds(1));
  clock.Enter(server::StepClock::kCompute, absl::Seconds(1));
  EXPECT_EQ(clock.NoteSeal(absl::Seconds(5)), absl::ZeroDuration());
  clock.Conclude(v1::OUTCOME_APPLIED, /*had_members=*/true, absl::Seconds(5));
  v1::JobStatus status;
  clock.Describe(status, absl::Seconds(5));
  EXPECT_EQ(status.last_step().compute_s(), 5);
}

TEST_F(GradientUseTest, OneMemberMayTakeItsSealBackWhileTheOtherWaits) {
  Seal(first_);
  Seal(second_, std::nullopt);
  MeasureBoth();
  EXPECT_EQ(Next(second_).norm().members_size(), 1);
  Reopen(second_);
  EXPECT_TRUE(Next(second_).has_reopened());
  EXPECT_TRUE(Quiet(first_));
  Seal(second_, CommitOf(), 4);
  MeasureBoth();
  EXPECT_EQ(Decision().grad_norm(), 2);
}

TEST_F(GradientUseTest, AMemberThatLeavesAReopenedAttemptMakesItVoid) {
  ReopenAll();
  Leave(second_, /*pushed=*/false);
  Seal(first_);
  EXPECT_TRUE(Mentions(Next(first_).decision().reason(), "a trainer left"));
}

TEST_F(GradientUseTest, ARestartNeedsNothingOfALostMember) {
  AwaitNorms();
  const uint64_t attempt = Job().attempt();
  v1::Reopen restart;
  restart.set_restarts(true);
  Reopen(first_, restart);
  Lose(second_);
  EXPECT_EQ(Next(first_).stamp().attempt(), attempt + 1);
  Seal(first_);
  MeasureBoth();
  EXPECT_EQ(Next(first_).decision().outcome(), v1::OUTCOME_APPLIED);
}

TEST_F(GradientUseTest, AMemberWithoutAWeightFollowsTheOthersButCannotStandInForThem) {
  for (const bool is_lost : {false, true}) {
    Seal(first_, CommitOf(), 0);
    Seal(second_, std::nullopt);
    MeasureBoth();
    ASSERT_TRUE(Next(second_).has_norm());
    is_lost ? Lose(second_) : Commit(second_, CommitWith({0.5, 0.5}));
    const v1::Decision decision = Next(first_).decision();
    EXPECT_EQ(decision.outcome(), is_lost ? v1::OUTCOME_VOID : v1::OUTCOME_APPLIED);
    EXPECT_EQ(decision.grad_norm(), is_lost ? 0 : 5);
    Next(second_);
  }
}

TEST_F(GradientUseTest, KeptSumsKeepJoinersOutAndChunksInPlaceForOneStep) {
  v1::Attach attach = AttachOf(2, 1);
  const PeerId joiner = Attach(attach);
  v1::DrainRequest drain;
  drain.set_daemon("id2");
  ASSERT_OK(cluster_.Drain(drain));
  const v1::Decision decision = Step(CommitWith({}, {}, /*kept=*/{1}));
  EXPECT_TRUE(decision.keeps_sums());
  EXPECT_FALSE(decision.moves());
  EXPECT_EQ(IdsOf(decision.changed()), Ids{0});
  EXPECT_EQ(IdsOf(LastCommand().update().kept()), Ids{1});
  EXPECT_TRUE(Quiet(joiner));
  EXPECT_TRUE(Step().moves());
}

TEST_F(GradientUseTest, KeptSumsNeedTheSameWeightAndTheSameMembers) {
  const v1::Commit keep = CommitWith({}, {}, /*kept=*/{1});
  Step(keep);
  Seal(first_);
  Seal(second_, CommitOf(), 2);
  EXPECT_FAILS(FromProto(Decision().error()), kFailedPrecondition, "'t1' was kept");
  Step(keep);
  Leave(second_);
  Seal(first_, CommitOf(), 2);
  EXPECT_TRUE(Mentions(Next(first_).decision().reason(), "a trainer left"));
}

TEST_F(GradientUseTest, AnOrderlyStopWaitsForTheStepThatUsesKeptSums) {
  Hold(first_);
  Step(CommitWith({}, {}, /*kept=*/{1}));
  ExpectStopToWait();
}

TEST_F(GradientUseTest, AnOrderlyStopWaitsForAReopenedAttempt) {
  ReopenAll();
  ExpectStopToWait();
}

TEST_F(GradientUseTest, NobodyResumesInAReopenedAttempt) {
  const PeerId other = Attach(AttachOf(2, 1));
  Step();
  v1::Attach attach = AttachOf(3, 1);
  attach.set_cohort(Next(other).admitted().cohort());
  *attach.mutable_resumes() = peers_[other].stamp;
  Leave(other);
  ReopenAll();
  const PeerId late = Attach(attach);
  ASSERT_OK(End(late));
  EXPECT_TRUE(Quiet(late));
  EXPECT_EQ(Step().outcome(), v1::OUTCOME_APPLIED);
}

TEST_F(GradientUseTest, AMemberThatHasMissedAWriteStillGetsItsUpdateCounts) {
  Seal(second_);
  Offer(first_, {1});
  ASSERT_TRUE(Next(first_).has_write_grant());
  v1::TrainerMessage message;
  (*message.mutable_end_write()->mutable_update_counts())[1] = 7;
  Say(first_, message);
  const std::array counts{0U, 7U, 0U};
  EXPECT_TRUE(std::ranges::equal(Next(first_).written().update_counts(), counts));
  Seal(first_);
  EXPECT_TRUE(std::ranges::equal(Decision().update_counts(), counts));

  for (const PeerId trainer : trainers_) Offer(trainer, {0});
  Say(first_, message);
  EXPECT_FAILS(End(first_), kInvalidArgument, "update count");
}

}  // namespace
}  // namespace zerod::test
