// One attempt at the coordinator: write rounds, seal, norm, commit and the decision.
#include <cmath>

#include "common/messages.h"
#include "common/rules.h"
#include "tests/cpp/server/cluster_fixture.h"

namespace zerod::test {
namespace {

using WriteRoundTest = ClusterFixture;
using AttemptTest = ClusterFixture;

TEST_F(WriteRoundTest, AJobIsUnreadableUntilItsOneUploaderIsDone) {
  const std::vector<PeerId> trainers = Gather(2);
  EXPECT_EQ(LastCommand().roster().members_size(), 0);
  Offer(trainers[1], {0, 1, 2});
  EXPECT_TRUE(Quiet(trainers[1]));
  Offer(trainers[0], {0, 1, 2});
  EXPECT_EQ(IdsOf(Next(trainers[0]).write_grant().tensors()), (Ids{0, 1, 2}));
  EXPECT_TRUE(Quiet(trainers[1]));
  ASSERT_EQ(LastCommand().roster().writers_size(), 1);
  EXPECT_EQ(LastCommand().roster().writers(0), 1U);
  const uint64_t term = LastCommand().stamp().term();

  EndWrite(trainers[0]);
  for (PeerId trainer : trainers) {
    EXPECT_EQ(IdsOf(Next(trainer).written().tensors()), (Ids{0, 1, 2}));
  }
  EXPECT_EQ(LastCommand().roster().members_size(), 2);
  EXPECT_EQ(LastCommand().roster().writers_size(), 0);
  EXPECT_GT(LastCommand().stamp().term(), term);
}

TEST_F(WriteRoundTest, ANewJobNeedsAllItsTensorsBeforeAnySeal) {
  const std::vector<PeerId> trainers = Gather(3);
  Offer(trainers[0], {0, 1});
  EXPECT_FAILS(End(trainers[0]), kFailedPrecondition, "every tensor");
  Seal(trainers[1]);
  EXPECT_FAILS(End(trainers[1]), kFailedPrecondition, "out of order");
  Offer(trainers[2], {0, 1, 2, 3});
  EXPECT_FAILS(End(trainers[2]), kInvalidArgument, "do not exist");
  EXPECT_EQ(Jobs(), 0);
}

TEST_F(WriteRoundTest, ALostUploaderIsFencedOffAndTheNextMemberPromoted) {
  const std::vector<PeerId> trainers = Gather(2);
  for (PeerId trainer : trainers) Offer(trainer, {0, 1, 2});
  const uint64_t term = LastCommand().stamp().term();
  Lose(trainers[0]);
  EXPECT_EQ(IdsOf(Next(trainers[1]).write_grant().tensors()), (Ids{0, 1, 2}));
  EXPECT_GT(LastCommand().stamp().term(), term);
  EndWrite(trainers[1]);
  EXPECT_TRUE(Next(trainers[1]).has_written());
  Seal(trainers[1]);
  Measure();
  EXPECT_EQ(Next(trainers[1]).decision().outcome(), v1::OUTCOME_APPLIED);
}

TEST_F(WriteRoundTest, ALostUploaderPromotesAWaitingJoiner) {
  const PeerId uploader = Gather(1)[0];
  Offer(uploader, {0, 1, 2});
  const PeerId joiner = Attach(AttachOf(1, 1));
  Lose(uploader);
  ASSERT_OK(End(joiner));
  EXPECT_TRUE(Next(joiner).admitted().needs_weights());
  EXPECT_EQ(LastCommand().roster().members_size(), 0);
  Offer(joiner, {0, 1, 2});
  EXPECT_EQ(IdsOf(Next(joiner).write_grant().tensors()), (Ids{0, 1, 2}));
}

TEST_F(WriteRoundTest, EachTensorComesFromTheLowestMemberThatOfferedIt) {
  const std::vector<PeerId> trainers = Start(3);
  Offer(trainers[2], {});
  Offer(trainers[1], {0, 1});
  Offer(trainers[0], {1});
  EXPECT_EQ(IdsOf(Next(trainers[0]).write_grant().tensors()), Ids{1});
  EXPECT_EQ(IdsOf(Next(trainers[1]).write_grant().tensors()), Ids{0});
  EndWrite(trainers[1]);
  EXPECT_TRUE(Quiet(trainers[1]));
  EndWrite(trainers[0]);
  for (PeerId trainer : trainers) {
    EXPECT_EQ(IdsOf(Next(trainer).written().tensors()), (Ids{0, 1}));
  }
  for (PeerId trainer : trainers) Seal(trainer);
  Measure();
  EXPECT_EQ(Next(trainers[0]).decision().outcome(), v1::OUTCOME_APPLIED);
}

TEST_F(WriteRoundTest, HalfWrittenValuesThatNobodyElseHasAreReverted) {
  const std::vector<PeerId> trainers = Start(2);
  Offer(trainers[0], {0, 1});
  Offer(trainers[1], {0});
  Lose(trainers[0]);
  EXPECT_EQ(IdsOf(LastCommand().roster().revert()), Ids{1});
  EXPECT_EQ(IdsOf(Next(trainers[1]).write_grant().tensors()), Ids{0});
  EndWrite(trainers[1]);
  EXPECT_TRUE(Next(trainers[1]).has_written());
}

TEST_F(WriteRoundTest, AShardThatIsLostEndsItsJob) {
  const PeerId trainer = Start(1)[0];
  v1::DaemonMessage message;
  *message.mutable_stamp() = LastCommand().stamp();
  message.mutable_shard_lost()->set_message("no room");
  Say(daemons_[1], message);
  EXPECT_FAILS(End(trainer), kDataLoss, "unix:d2 lost its part of job 'job': no room");
  EXPECT_EQ(Jobs(), 0);
}

TEST_F(WriteRoundTest, AMemberThatSealedOnTheOldWeightsMakesTheAttemptVoid) {
  const std::vector<PeerId> trainers = Start(2);
  Seal(trainers[0]);
  Offer(trainers[1], {1});
  EXPECT_TRUE(Next(trainers[1]).has_write_grant());
  EndWrite(trainers[1]);
  EXPECT_TRUE(Next(trainers[1]).has_written());
  Seal(trainers[1]);
  const v1::Decision decision = Next(trainers[0]).decision();
  EXPECT_EQ(decision.outcome(), v1::OUTCOME_VOID);
  EXPECT_EQ(IdsOf(decision.changed()), Ids{1});
  EXPECT_EQ(peers_[trainers[0]].stamp.term(), Job().term());
}

TEST_F(AttemptTest, AppliesTheClippedWeightedMean) {
  const std::vector<PeerId> trainers = Start(2);
  const uint64_t attempt = Job().attempt();
  Seal(trainers[1], CommitOf(0.5, 1), 3);
  EXPECT_FALSE(LastCommand().has_measure());
  Seal(trainers[0], CommitOf(0.5, 1), 1);
  Measure(MeasurementOf(36, {0}), MeasurementOf(64, {0, 2}));
  for (PeerId trainer : trainers) {
    const v1::Decision decision = Next(trainer).decision();
    EXPECT_EQ(decision.outcome(), v1::OUTCOME_APPLIED);
    EXPECT_EQ(decision.step(), 1U);
    EXPECT_EQ(decision.grad_norm(), 2.5);
    EXPECT_EQ(decision.trainers(), 2U);
    EXPECT_EQ(IdsOf(decision.changed()), (Ids{0, 2}));
  }
  for (PeerId daemon : daemons_) {
    const v1::DaemonCommand& command = peers_[daemon].commands.back();
    EXPECT_EQ(command.stamp().attempt(), attempt + 1);
    EXPECT_EQ(command.update().attempt(), attempt);
    EXPECT_EQ(IdsOf(command.update().tensors()), (Ids{0, 2}));
    EXPECT_FLOAT_EQ(command.update().sum_factor(), 1 / (2.5 + 1e-6) / 4);
    EXPECT_EQ(command.update().groups().at(0).sgd().lr(), 0.5);
    EXPECT_EQ(command.update().buffer_source(), 1U);
  }
}

TEST_F(AttemptTest, NeverScalesASmallGradientUp) {
  Seal(Start(1)[0], CommitOf(1, 100), 2);
  Measure();
  EXPECT_EQ(LastCommand().update().sum_factor(), 0.5);
}

TEST_F(AttemptTest, TellsTheNormToThoseWhoHaveNotCommitted) {
  const std::vector<PeerId> trainers = Start(2);
  Seal(trainers[0]);
  Seal(trainers[1], std::nullopt);
  Measure();
  EXPECT_EQ(Next(trainers[1]).norm().grad_norm(), 5);
  EXPECT_TRUE(Quiet(trainers[0]));
  Commit(trainers[1]);
  for (PeerId trainer : trainers) EXPECT_EQ(Next(trainer).decision().step(), 1U);
}

TEST_F(AttemptTest, ASkippedStepCountsAndChangesOnlyBuffers) {
  const PeerId trainer = Start(1)[0];
  Seal(trainer);
  Measure(MeasurementOf(1, {0, 2}), MeasurementOf(0, {1}, {1}));
  const v1::Decision decision = Next(trainer).decision();
  EXPECT_EQ(decision.outcome(), v1::OUTCOME_SKIPPED);
  EXPECT_EQ(decision.step(), 1U);
  EXPECT_EQ(decision.reason(), "t1");
  EXPECT_TRUE(std::isinf(decision.grad_norm()));
  EXPECT_EQ(IdsOf(LastCommand().update().tensors()), Ids{2});
  Seal(trainer);
  Measure();
  EXPECT_EQ(Next(trainer).decision().grad_norm(), 10);
  EXPECT_EQ(Job().step(), 2U);
  EXPECT_EQ(Job().skipped_steps(), 1U);
}

TEST_F(AttemptTest, NoWeightIsFineOnlyWithoutGradients) {
  const PeerId trainer = Start(1)[0];
  Seal(trainer, CommitOf(), 0);
  Measure(MeasurementOf(0, {}), MeasurementOf(0, {}));
  EXPECT_EQ(Next(trainer).decision().outcome(), v1::OUTCOME_APPLIED);
  Seal(trainer, CommitOf(), 0);
  Measure();
  EXPECT_FAILS(FromProto(Next(trainer).decision().error()), kInvalidArgument, "add up to 0");
  EXPECT_EQ(Job().step(), 1U);
}

TEST_F(AttemptTest, DisagreementIsVoidAndCanBeMended) {
  const std::vector<PeerId> trainers = Start(2);
  for (const auto& [commit, text] : {std::pair(CommitOf(2), "disagree on parameter group 0"),
                                     std::pair(CommitOf(1, 5), "disagree on the clip limit")}) {
    Seal(trainers[0]);
    Seal(trainers[1], commit);
    Measure();
    EXPECT_TRUE(LastCommand().has_roster());
    for (PeerId trainer : trainers) {
      const v1::Decision decision = Next(trainer).decision();
      EXPECT_EQ(decision.outcome(), v1::OUTCOME_VOID);
      EXPECT_FAILS(FromProto(decision.error()), kFailedPrecondition, text);
    }
  }
  for (PeerId trainer : trainers) Seal(trainer);
  Measure();
  EXPECT_EQ(Next(trainers[0]).decision().step(), 1U);
}

TEST_F(AttemptTest, AVoidIsAnnouncedOnlyOnceAllHaveSealed) {
  const std::vector<PeerId> trainers = Start(3);
  const uint64_t attempt = Job().attempt();
  Seal(trainers[0], std::nullopt);
  Lose(trainers[1]);
  EXPECT_TRUE(Quiet(trainers[0]));
  Seal(trainers[2]);
  for (PeerId trainer : {trainers[0], trainers[2]}) {
    const v1::CoordinatorMessage message = Next(trainer);
    EXPECT_EQ(message.decision().outcome(), v1::OUTCOME_VOID);
    EXPECT_EQ(message.decision().step(), 0U);
    EXPECT_EQ(message.stamp().attempt(), attempt + 1);
  }
  EXPECT_EQ(LastCommand().roster().members_size(), 2);
}

TEST_F(AttemptTest, AMemberMayAbandonIt) {
  const std::vector<PeerId> trainers = Start(2);
  v1::TrainerMessage message;
  message.mutable_seal()->set_abandon("out of memory");
  Say(trainers[1], message);
  Seal(trainers[0]);
  EXPECT_TRUE(Mentions(Next(trainers[0]).decision().reason(), "abandoned it: out of memory"));
  EXPECT_EQ(Next(trainers[1]).decision().outcome(), v1::OUTCOME_VOID);
}

TEST_F(AttemptTest, ALossAfterEveryPushIsInVoidsNeitherItNorTheNext) {
  const std::vector<PeerId> trainers = Start(2);
  for (PeerId trainer : trainers) Seal(trainer);
  Lose(trainers[0]);
  Measure();
  EXPECT_EQ(LastCommand().update().sum_factor(), 0.5);
  EXPECT_EQ(LastCommand().update().buffer_source(), 1U);
  EXPECT_EQ(Next(trainers[1]).decision().trainers(), 2U);
  Seal(trainers[1]);
  Measure();
  EXPECT_EQ(Next(trainers[1]).decision().step(), 2U);
}

TEST_F(AttemptTest, LeavingVoidsItOnlyAfterAPush) {
  const std::vector<PeerId> trainers = Start(3);
  Seal(trainers[0]);
  Seal(trainers[1]);
  Leave(trainers[2]);
  EXPECT_TRUE(Next(trainers[2]).has_left());
  Measure();
  EXPECT_EQ(Next(trainers[0]).decision().outcome(), v1::OUTCOME_APPLIED);
  Leave(trainers[1], /*pushed=*/true);
  Seal(trainers[0]);
  EXPECT_EQ(Next(trainers[0]).decision().outcome(), v1::OUTCOME_VOID);
}

TEST_F(AttemptTest, LeavingWithADecisionUnreadSparesTheNextAttempt) {
  const std::vector<PeerId> trainers = Start(2);
  const v1::Stamp sealed_with = peers_[trainers[1]].stamp;
  for (PeerId trainer : trainers) Seal(trainer);
  Measure();
  EXPECT_EQ(Next(trainers[0]).decision().step(), 1U);
  peers_[trainers[1]].stamp = sealed_with;
  Leave(trainers[1], /*pushed=*/true);
  Seal(trainers[0]);
  Measure();
  EXPECT_EQ(Next(trainers[0]).decision().step(), 2U);
}

TEST_F(AttemptTest, AMessageOutOfTurnLosesOnlyItsSender) {
  const std::vector<PeerId> trainers = Start(6);
  Commit(trainers[1]);
  EndWrite(trainers[2]);
  Seal(trainers[3]);
  Seal(trainers[3]);
  Seal(trainers[4]);
  Offer(trainers[4], {0});
  const PeerId joiner = Attach(AttachOf(6, 1));
  Seal(joiner);
  for (PeerId trainer : {trainers[1], trainers[2], trainers[3], trainers[4], joiner}) {
    EXPECT_FAILS(End(trainer), kFailedPrecondition, "out of order");
  }
  Say(trainers[5], v1::TrainerMessage());
  EXPECT_FAILS(End(trainers[5]), kInvalidArgument);
  Seal(trainers[0]);
  EXPECT_EQ(Next(trainers[0]).decision().outcome(), v1::OUTCOME_VOID);
}

TEST_F(AttemptTest, AnyPartOfTheStampCanBeStale) {
  const std::vector<PeerId> trainers = Start(3);
  peers_[trainers[0]].stamp.set_job_id("an earlier job");
  peers_[trainers[1]].stamp.set_term(Job().term() - 1);
  peers_[trainers[2]].stamp.set_attempt(Job().attempt() + 1);
  for (PeerId trainer : trainers) {
    Seal(trainer);
    EXPECT_FAILS(End(trainer), kAborted, "stale stamp");
  }
}

TEST_F(AttemptTest, RefusesASealThatMakesNoSense) {
  const std::vector<PeerId> trainers = Start(5);
  Seal(trainers[0], CommitOf(), -1);
  Seal(trainers[1], CommitOf(std::nan("")));
  Seal(trainers[2], CommitOf(1, -1));
  Seal(trainers[3], v1::Commit());
  Seal(trainers[4], CommitOf(1, 0, std::string(kMaxClientStateBytes + 1, 'x')));
  for (PeerId trainer : trainers) EXPECT_FAILS(End(trainer), kInvalidArgument) << trainer;
  EXPECT_EQ(Job().step(), 0U);
}

TEST_F(AttemptTest, AMemberMayAbandonAfterItHasSeenTheNorm) {
  const std::vector<PeerId> trainers = Start(2);
  Seal(trainers[0]);
  Seal(trainers[1], std::nullopt);
  Measure();
  EXPECT_EQ(Next(trainers[1]).norm().grad_norm(), 5);
  v1::Commit commit = CommitOf();
  commit.set_abandon("too large");
  Commit(trainers[1], commit);
  const v1::Decision decision = Next(trainers[0]).decision();
  EXPECT_EQ(decision.outcome(), v1::OUTCOME_VOID);
  EXPECT_TRUE(Mentions(decision.reason(), "too large"));
}

// Two members have sealed a step of LAMB, and the shards have been asked for its norms.
class ProbeTest : public ClusterFixture {
 protected:
  void SetUp() override {
    for (uint32_t rank = 0; rank < 2; ++rank) {
      v1::Attach attach = AttachOf(rank, 2);
      *attach.mutable_spec()->mutable_rule() =
          MakeRule("lamb", std::vector<std::string>{"exp_avg", "exp_avg_sq"});
      trainers_.push_back(Attach(attach));
    }
    for (PeerId trainer : trainers_) Offer(trainer, {0, 1, 2});
    EndWrite(trainers_[0]);
    for (PeerId trainer : trainers_) peers_[trainer].inbox.clear();
    SealAll();
    Measure();
    ASSERT_TRUE(LastCommand().has_probe());
    stamp_ = LastCommand().stamp();
  }

  void SealAll() {
    v1::Commit commit;
    *commit.add_groups() = ToProto(Hyperparameters(Lamb{.max_trust = 4}));
    for (PeerId trainer : trainers_) Seal(trainer, commit);
  }

  // Each part is a tensor, and its squares of weights and of the direction.
  void Answer(PeerId daemon, const std::vector<std::tuple<uint32_t, float, float>>& parts) {
    v1::DaemonMessage message;
    *message.mutable_stamp() = stamp_;
    v1::TensorNorms& norms = *message.mutable_tensor_norms();
    for (const auto& [tensor, weights, direction] : parts) {
      v1::TensorNorms::Part& part = *norms.add_parts();
      part.set_tensor(tensor);
      *part.mutable_weight_squares() = MeasurementOf(weights, {}).sum_of_squares();
      *part.mutable_direction_squares() = MeasurementOf(direction, {}).sum_of_squares();
    }
    Say(daemon, message);
  }

  std::vector<float> Ratios() {
    return {LastCommand().update().trust_ratios().begin(),
            LastCommand().update().trust_ratios().end()};
  }

  std::vector<PeerId> trainers_;
  v1::Stamp stamp_;
};

TEST_F(ProbeTest, TrustRatiosCoverWholeTensorsAndAreBounded) {
  Answer(daemons_[0], {{0, 30, 1}});
  EXPECT_TRUE(Quiet(trainers_[0]));
  EXPECT_EQ(Job().phase(), "probing");
  Lose(trainers_[0]);
  Answer(daemons_[1], {{0, 6, 3}, {1, 100, 1}});
  EXPECT_EQ(Next(trainers_[1]).decision().outcome(), v1::OUTCOME_APPLIED);
  EXPECT_EQ(Ratios(), (std::vector<float>{3, 4}));
}

TEST_F(ProbeTest, ATensorWithANormOfZeroIsTrustedAsItIs) {
  Answer(daemons_[0], {{0, 0, 1}});
  Answer(daemons_[1], {{1, 1, 0}});
  EXPECT_EQ(Ratios(), (std::vector<float>{1, 1}));
}

TEST_F(ProbeTest, AShardThatNeverAnswersVoidsTheAttemptAndItsLateAnswerIsIgnored) {
  Answer(daemons_[0], {{0, 1, 1}});
  Pass(kStepTimeout + kTick);
  const v1::Decision decision = Next(trainers_[0]).decision();
  EXPECT_EQ(decision.outcome(), v1::OUTCOME_VOID);
  EXPECT_TRUE(Mentions(decision.reason(), "unix:d2"));
  Answer(daemons_[1], {{0, 1, 1}});
  EXPECT_TRUE(End(daemons_[1]).ok());

  SealAll();
  Measure(MeasurementOf(1, {0, 2}, {0}));
  EXPECT_EQ(Ratios(), std::vector<float>{1});  // the buffer's; a skipped step needs no probe
  EXPECT_EQ(Job().skipped_steps(), 1U);
}

TEST_F(ProbeTest, MalformedNormsLoseTheirDaemon) {
  Answer(daemons_[1], {{3, 1, 1}});
  EXPECT_FAILS(End(daemons_[1]), kInvalidArgument, "malformed");
}

}  // namespace
}  // namespace zerod::test
