// How silent and late peers are lost.
#include "common/messages.h"
#include "tests/cpp/server/cluster_fixture.h"

namespace zerod::test {
namespace {

using LeaseTest = ClusterFixture;

TEST_F(LeaseTest, AFrozenTrainerIsLostOnceItHoldsSomeoneUp) {
  const std::vector<PeerId> trainers = Start(2);
  peers_[trainers[1]].frozen = true;
  Pass(3 * kLease);
  EXPECT_OK(End(trainers[1]));
  Seal(trainers[0]);
  Pass(kLease / 4);
  EXPECT_FAILS(End(trainers[1]), kAborted, "lease lapsed");
  const v1::Decision decision = Next(trainers[0]).decision();
  EXPECT_EQ(decision.outcome(), v1::OUTCOME_VOID);
  EXPECT_TRUE(Mentions(decision.reason(), "trainer 2 (rank 1, pid 101 on host) was lost"));
  EXPECT_FALSE(decision.has_error());
}

TEST_F(LeaseTest, ALaunchThatIsStoppedTogetherGoesOn) {
  const std::vector<PeerId> trainers = Start(2);
  Seal(trainers[0]);
  for (PeerId trainer : trainers) peers_[trainer].frozen = true;
  Pass(5 * kLease);
  EXPECT_FALSE(cluster_.IsNeeded());
  for (PeerId trainer : trainers) {
    peers_[trainer].frozen = false;
    Pass(2 * kTick);
  }
  Seal(trainers[1]);
  Measure();
  EXPECT_EQ(Next(trainers[0]).decision().outcome(), v1::OUTCOME_APPLIED);
}

TEST_F(LeaseTest, ASilentTrainerThatHoldsUpNobodyLastsItsStepTimeout) {
  const PeerId trainer = Start(1)[0];
  peers_[trainer].frozen = true;
  Pass(kStepTimeout - kTick);
  EXPECT_OK(End(trainer));
  Pass(kTick);
  EXPECT_FAILS(End(trainer), kAborted, "silent for 1m");
}

class PrivateLeaseTest : public ClusterFixture {
 protected:
  PrivateLeaseTest() : ClusterFixture(/*expire_idle=*/false) {}
};

TEST_F(PrivateLeaseTest, ALaunchMayBeStoppedForAnyTime) {
  const PeerId trainer = Start(1)[0];
  peers_[trainer].frozen = true;
  Pass(3 * kStepTimeout);
  EXPECT_OK(End(trainer));
}

TEST_F(LeaseTest, ANewLaunchReplacesOneWhoseLeasesLapsed) {
  const std::vector<PeerId> old = Start(2);
  for (PeerId trainer : old) peers_[trainer].frozen = true;
  Pass(kLease);
  const PeerId next = Attach(AttachOf(0, 1, "b"));
  for (PeerId trainer : old) EXPECT_FAILS(End(trainer), kAborted, "another trainer came");
  EXPECT_EQ(Next(next).admitted().trainers(), 1U);
}

TEST_F(LeaseTest, ANewLaunchCreatesAgainAJobWhoseUploaderLapsed) {
  peers_[Gather(1)[0]].frozen = true;
  Pass(kLease);
  EXPECT_TRUE(Next(Attach(AttachOf(0, 1, "b"))).admitted().needs_weights());
}

TEST_F(LeaseTest, TheStepTimeoutNamesAndDropsTheStraggler) {
  const std::vector<PeerId> trainers = Start(2);
  const std::string straggler = "trainer 2 (rank 1, pid 101 on host)";
  Pass(2 * kStepTimeout);  // nobody waits yet
  EXPECT_EQ(Job().waiting_for_size(), 0);
  Seal(trainers[0]);
  Pass(kStepTimeout - kTick);
  EXPECT_TRUE(Quiet(trainers[0]));
  EXPECT_EQ(Job().waiting_for().at(0), straggler);
  EXPECT_EQ(peers_[trainers[0]].heartbeat_reply.waiting_for(), straggler);
  Pass(kTick);
  EXPECT_FAILS(End(trainers[1]), kDeadlineExceeded, straggler);
  EXPECT_FAILS(FromProto(Next(trainers[0]).decision().error()), kDeadlineExceeded, straggler);
  EXPECT_OK(End(trainers[0]));
}

TEST_F(LeaseTest, TheStepTimeoutCoversACommitThatNeverComes) {
  const std::vector<PeerId> trainers = Start(2);
  Seal(trainers[0]);
  Seal(trainers[1], std::nullopt);
  Measure();
  Pass(kStepTimeout);
  EXPECT_FAILS(End(trainers[1]), kDeadlineExceeded);
  EXPECT_FAILS(FromProto(Next(trainers[0]).decision().error()), kDeadlineExceeded, "trainer 2");
  EXPECT_EQ(Job().step(), 0U);
}

TEST_F(LeaseTest, TheStepTimeoutNamesADaemonAndItsLateAnswerIsIgnored) {
  const PeerId trainer = Start(1)[0];
  Seal(trainer, std::nullopt);
  const v1::DaemonMessage late = AnswerToMeasure(MeasurementOf(1e6, {0}));
  Say(daemons_[0], late);
  Pass(kStepTimeout);
  EXPECT_FAILS(FromProto(Next(trainer).decision().error()), kDeadlineExceeded,
               "for daemon unix:d2");
  Seal(trainer);
  Say(daemons_[1], late);
  Measure();
  EXPECT_EQ(Next(trainer).decision().grad_norm(), 10);
}

TEST_F(LeaseTest, AStreamThatSaysNothingIsEnded) {
  const PeerId newcomer = Open();
  peers_[newcomer].frozen = true;
  Pass(kLease);
  EXPECT_FAILS(End(newcomer), kAborted, "silent");
}

TEST_F(LeaseTest, ASilentDaemonIsLostOnlyWhileThereAreJobs) {
  peers_[daemons_[1]].frozen = true;
  Pass(3 * kLease);
  EXPECT_OK(End(daemons_[1]));
  const PeerId trainer = Attach(AttachOf(0, 1));
  Pass(kLease);
  EXPECT_FAILS(End(daemons_[1]), kAborted, "silent");
  EXPECT_FAILS(End(trainer), kUnavailable, "daemon unix:d2 was lost");
  EXPECT_OK(End(daemons_[0]));
}

TEST_F(LeaseTest, PushesThatNoDaemonTakesAreNamedAndTimeOut) {
  std::vector<PeerId> trainers;
  for (const uint32_t rank : {0, 1}) {
    v1::Attach attach = AttachOf(rank, 2);
    attach.set_deterministic(true);
    trainers.push_back(Attach(attach));
  }
  for (const PeerId trainer : trainers) Offer(trainer, {0, 1, 2});
  EndWrite(trainers[0]);
  Seal(trainers[1]);
  peers_[trainers[0]].frozen = true;  // its heartbeats are these
  v1::TrainerMessage heartbeat;
  heartbeat.mutable_heartbeat()->set_awaits_turn(true);
  for (absl::Duration waited; waited < kStepTimeout; waited += kTick) {
    Say(trainers[0], heartbeat);
    ASSERT_TRUE(
        Mentions(peers_[trainers[0]].heartbeat_reply.waiting_for(), "the pushes of trainer 1"));
    Pass(kTick);
  }
  EXPECT_FAILS(End(trainers[0]), kDeadlineExceeded, "the pushes of trainer 1");
  EXPECT_EQ(peers_[trainers[1]].inbox.back().decision().outcome(), v1::OUTCOME_VOID);
}

}  // namespace
}  // namespace zerod::test
