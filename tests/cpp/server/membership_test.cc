// Who gets into a job and a cluster, and how they are lost.
#include "server/coordinator/membership.h"

#include "common/messages.h"
#include "tests/cpp/server/cluster_fixture.h"

namespace zerod::test {
namespace {

using AdmissionTest = ClusterFixture;
using LeaseTest = ClusterFixture;
using ClusterTest = ClusterFixture;

v1::Attach Elastic(const std::string& launch) {
  v1::Attach attach = AttachOf(0, 1, launch);
  attach.set_elastic(true);
  return attach;
}

TEST_F(AdmissionTest, WaitsForTheQuorumAndNumbersMembersByRank) {
  const PeerId last = Attach(AttachOf(2, 3));
  const PeerId first = Attach(AttachOf(0, 3));
  Pass(kTick);
  EXPECT_TRUE(Quiet(first));
  EXPECT_EQ(peers_[first].pulse.waiting_for(), "1 more trainer to reach min_trainers");
  const PeerId middle = Attach(AttachOf(1, 3));
  uint64_t expected_id = 0;
  for (PeerId trainer : {first, middle, last}) {
    const v1::Admitted admitted = Next(trainer).admitted();
    EXPECT_EQ(admitted.member_id(), ++expected_id);
    EXPECT_EQ(admitted.trainers(), 3U);
    EXPECT_EQ(admitted.placement().daemons_size(), 2);
    EXPECT_TRUE(admitted.needs_weights());
  }
}

TEST_F(AdmissionTest, WaitsForEveryShardAndPassesOnItsRefusal) {
  peers_[daemons_[1]].frozen = true;
  const PeerId trainer = Attach(AttachOf(0, 1));
  EXPECT_TRUE(Quiet(trainer));
  EXPECT_EQ(Job().waiting_for().at(0), "daemon unix:d2");
  v1::DaemonMessage answer;
  *answer.mutable_stamp() = LastCommand().stamp();
  *answer.mutable_shard_created()->mutable_error() = ToProto(absl::ResourceExhaustedError("full"));
  Say(daemons_[1], answer);
  EXPECT_FAILS(End(trainer), kResourceExhausted, "daemon unix:d2: full");
  EXPECT_TRUE(LastCommand().has_drop_shard());
  EXPECT_EQ(Jobs(), 0);
}

TEST_F(AdmissionTest, AShardThatTimesOutIsWorthAnotherTry) {
  peers_[daemons_[1]].frozen = true;
  const PeerId trainer = Attach(AttachOf(0, 1));
  v1::DaemonMessage answer;
  *answer.mutable_stamp() = LastCommand().stamp();
  *answer.mutable_shard_created()->mutable_error() = ToProto(absl::DeadlineExceededError("hung"));
  Say(daemons_[1], answer);
  EXPECT_FAILS(End(trainer), kUnavailable, "daemon unix:d2: hung");
}

TEST_F(AdmissionTest, RefusesMalformedAttaches) {
  std::vector<v1::Attach> bad(5, AttachOf(0, 1, ""));
  bad[0].clear_job();
  bad[1].set_min_trainers(0);
  bad[2].set_step_timeout_s(std::nan(""));
  bad[3].clear_spec();
  bad[4].set_host("two\nlines");
  for (const v1::Attach& attach : bad) EXPECT_FAILS(End(Attach(attach)), kInvalidArgument);
  v1::Attach newer = AttachOf(0, 1);
  newer.set_protocol_version(kProtocolVersion + 1);
  EXPECT_FAILS(End(Attach(newer)), kFailedPrecondition, "protocol versions");
  v1::Attach needy = AttachOf(0, 1);
  needy.add_needs("time travel");
  EXPECT_FAILS(End(Attach(needy)), kFailedPrecondition, "lacks; upgrade the daemons");
  const PeerId rude = Open();
  Seal(rude);
  EXPECT_FAILS(End(rude), kFailedPrecondition, "must be Attach");
  EXPECT_EQ(Jobs(), 0);
}

TEST_F(AdmissionTest, CountsOtherJobsAgainstTheMemory) {
  const auto large = [&](const std::string& name) {
    v1::Attach attach = AttachOf(0, 1, "");
    attach.set_job(name);
    *attach.mutable_spec() = Spec({{{100'000'000}}});
    return Attach(attach);
  };
  EXPECT_OK(End(large("first")));
  EXPECT_FAILS(End(large("second")), kResourceExhausted, "needs 1.1 GiB");
  ASSERT_OK(Delete("first", /*force=*/true));
  EXPECT_OK(End(large("second")));
}

TEST_F(AdmissionTest, AModelThatDiffersFailsItsWholeLaunch) {
  const PeerId early = Attach(AttachOf(0, 3));
  v1::Attach other = AttachOf(1, 3);
  other.mutable_spec()->mutable_tensors(1)->set_shape(0, 9);
  const PeerId odd = Attach(other);
  const PeerId late = Attach(AttachOf(2, 3));
  for (PeerId trainer : {early, odd, late}) {
    EXPECT_FAILS(End(trainer), kFailedPrecondition, "rank 1 (pid 101 on host) differs");
    EXPECT_FAILS(End(trainer), kFailedPrecondition, "it has 't1' (float32 [9]");
  }
  EXPECT_EQ(Jobs(), 0);
  EXPECT_TRUE(Next(Attach(AttachOf(0, 1, "b"))).has_admitted());
}

TEST_F(AdmissionTest, AfterJoinersTheNextOnesWaitForAStepUnlessNobodyIsLeftToTakeIt) {
  const PeerId member = Start(1)[0];
  const PeerId first = Attach(Elastic("b"));
  Seal(member);
  Measure();
  ASSERT_TRUE(Next(first).has_admitted());
  Lose(first);
  const PeerId second = Attach(Elastic("c"));
  Seal(member);
  EXPECT_TRUE(Quiet(second));
  Seal(member);
  Measure();
  ASSERT_TRUE(Next(second).has_admitted());
  EXPECT_EQ(Job().step(), 2U);

  const PeerId third = Attach(Elastic("d"));
  Lose(second);
  Lose(member);
  EXPECT_TRUE(Next(third).has_admitted());
}

TEST_F(AdmissionTest, AJoinersPeriodicSaveHoldsFromItsFirstStep) {
  const PeerId member = Start(1)[0];
  v1::Attach attach = Elastic("b");
  attach.mutable_periodic_save()->set_directory("/root/saves");
  attach.mutable_periodic_save()->set_every_steps(1);
  const PeerId joiner = Attach(attach);
  const auto is_saving = [&] {
    return std::ranges::any_of(peers_[daemons_[0]].commands, &v1::DaemonCommand::has_snapshot);
  };
  Seal(member);
  Measure();
  EXPECT_FALSE(is_saving());
  Seal(member);
  Seal(joiner);
  Measure();
  EXPECT_TRUE(is_saving());
}

TEST_F(AdmissionTest, AnotherModelOrOptimizerLeavesARunningJobAlone) {
  const PeerId member = Start(1)[0];
  std::vector<v1::Attach> others(4, Elastic("b"));
  others[0].mutable_spec()->mutable_tensors()->RemoveLast();
  others[1].mutable_spec()->mutable_rule()->clear_slots();
  others[2].mutable_spec()->set_groups(2);
  others[3].set_ephemeral(true);
  EXPECT_FAILS(End(Attach(others[0])), kFailedPrecondition, "no more tensors");
  EXPECT_FAILS(End(Attach(others[1])), kFailedPrecondition, "0 state slots");
  EXPECT_FAILS(End(Attach(others[2])), kFailedPrecondition, "2 parameter groups");
  EXPECT_FAILS(End(Attach(others[3])), kFailedPrecondition, "not ephemeral");
  Seal(member);
  Measure();
  EXPECT_EQ(Next(member).decision().outcome(), v1::OUTCOME_APPLIED);
}

TEST_F(AdmissionTest, AnotherLaunchMustBeElasticAndJoinsAtTheNextDecision) {
  const PeerId member = Start(1)[0];
  EXPECT_FAILS(End(Attach(AttachOf(0, 1, "b"))), kFailedPrecondition, "another launch");
  const PeerId joiner = Attach(Elastic("b"));
  Seal(member, CommitOf(1, 0, "position 1"));
  EXPECT_TRUE(Quiet(joiner));
  Measure();
  EXPECT_EQ(Next(member).decision().trainers(), 1U);
  const v1::Admitted admitted = Next(joiner).admitted();
  EXPECT_EQ(admitted.member_id(), 2U);
  EXPECT_FALSE(admitted.needs_weights());
  EXPECT_EQ(admitted.progress().step(), 1U);
  EXPECT_EQ(admitted.progress().client_state(), "position 1");
  EXPECT_EQ(peers_[joiner].stamp.attempt(), peers_[member].stamp.attempt());
  EXPECT_EQ(LastCommand().update().roster().members_size(), 2);
}

TEST_F(AdmissionTest, TrainersWithoutALaunchCountAsOneUntilTrainingBegins) {
  Attach(AttachOf(0, 2, ""));
  EXPECT_TRUE(Next(Attach(AttachOf(1, 2, ""))).has_admitted());
  EXPECT_FAILS(End(Attach(AttachOf(0, 2, ""))), kFailedPrecondition, "another launch");
}

TEST_F(AdmissionTest, LosingATrainerWhileGatheringFailsItsLaunch) {
  const PeerId waiting = Attach(AttachOf(0, 3));
  Lose(Attach(AttachOf(1, 3)));
  EXPECT_FAILS(End(waiting), kAborted, "before training began");
  EXPECT_FAILS(End(Attach(AttachOf(2, 3))), kAborted, "rank 1");
}

TEST_F(AdmissionTest, ATrainerDoesNotWaitForThePeerWhoseLeaseItEnded) {
  Leave(Start(1)[0]);
  peers_[Attach(AttachOf(0, 2, "b"))].frozen = true;
  Pass(kLease);
  EXPECT_FAILS(End(Attach(AttachOf(1, 2, "b"))), kAborted, "before training began");
}

TEST_F(AdmissionTest, ATrainerDoesNotWaitForAPeerThatWentWithTheJob) {
  Leave(Start(1)[0]);
  Attach(AttachOf(0, 2, "b"));
  Lose(daemons_[1]);
  EXPECT_FAILS(End(Attach(AttachOf(1, 2, "b"))), kUnavailable, "daemon unix:d2 was lost");
}

TEST_F(AdmissionTest, AQuorumThatNeverComesTimesOut) {
  const PeerId trainer = Attach(AttachOf(0, 3));
  Pass(kStepTimeout - kTick);
  EXPECT_OK(End(trainer));
  Pass(kTick);
  EXPECT_FAILS(End(trainer), kDeadlineExceeded, "2 more trainers to reach min_trainers");
  EXPECT_EQ(Jobs(), 0);
}

TEST_F(AdmissionTest, ANamedJobOutlivesItsTrainers) {
  const std::vector<PeerId> trainers = Start(2);
  Seal(trainers[0], CommitOf(1, 0, "lowest"));
  Seal(trainers[1], CommitOf(1, 0, "other"));
  Measure(MeasurementOf(0, {0}, {0}));
  for (PeerId trainer : trainers) Lose(trainer);
  EXPECT_EQ(Job().phase(), "idle");
  EXPECT_EQ(LastCommand().roster().members_size(), 0);

  const PeerId next = Attach(AttachOf(0, 2, "b"));
  EXPECT_TRUE(Quiet(next));
  Attach(AttachOf(1, 2, "b"));
  const v1::Admitted admitted = Next(next).admitted();
  EXPECT_EQ(admitted.member_id(), 3U);
  EXPECT_EQ(admitted.progress().step(), 1U);
  EXPECT_EQ(admitted.progress().skipped_steps(), 1U);
  EXPECT_EQ(admitted.progress().last_outcome(), v1::OUTCOME_SKIPPED);
  EXPECT_EQ(admitted.progress().client_state(), "lowest");
}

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
  EXPECT_EQ(peers_[trainers[0]].pulse.waiting_for(), straggler);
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
  const PeerId stranger = Open();
  peers_[stranger].frozen = true;
  Pass(kLease);
  EXPECT_FAILS(End(stranger), kAborted, "silent");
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

TEST_F(ClusterTest, ALostDaemonEndsOnlyTheJobsThatItHeld) {
  const PeerId trainer = Start(1)[0];
  Lose(Join());
  EXPECT_OK(End(trainer));
  Lose(daemons_[1]);
  EXPECT_FAILS(End(trainer), kUnavailable, "a part of job 'job'");
  EXPECT_TRUE(LastCommand().has_drop_shard());
  EXPECT_EQ(Jobs(), 0);
  EXPECT_EQ(Next(Attach(AttachOf(0, 1, "b"))).admitted().placement().daemons_size(), 1);
}

TEST_F(ClusterTest, ADaemonThatJoinsAgainReplacesItself) {
  const PeerId again = Open();
  Say(again, HelloOf(daemons_[1]));
  EXPECT_FAILS(End(daemons_[1]), kAborted, "joined again");
  EXPECT_TRUE(peers_[again].commands.at(0).has_welcome());
  EXPECT_EQ(cluster_.Describe().daemons_size(), 2);
}

TEST_F(ClusterTest, DropsDaemonsThatBreakTheProtocol) {
  const PeerId rude = Open();
  Say(rude, v1::DaemonMessage());
  EXPECT_FAILS(End(rude), kFailedPrecondition, "must be Hello");
  const PeerId twice = Join();
  Say(twice, HelloOf(twice));
  EXPECT_FAILS(End(twice), kInvalidArgument, "second Hello");

  const PeerId trainer = Start(1)[0];
  Seal(trainer);
  const PeerId outsider = Join();
  Say(outsider, AnswerToMeasure(MeasurementOf(1, {0})));
  EXPECT_FAILS(End(outsider), kInvalidArgument, "no shard");
  EXPECT_OK(End(trainer));
  Say(daemons_[1], AnswerToMeasure(MeasurementOf(1, {3})));
  EXPECT_FAILS(End(daemons_[1]), kInvalidArgument, "malformed");
  EXPECT_FAILS(End(trainer), kUnavailable);
}

TEST_F(ClusterTest, DeletesAJobWithTrainersOnlyByForce) {
  const PeerId trainer = Start(1)[0];
  const std::string id = Job().id();
  EXPECT_FAILS(Delete("other", true), kNotFound);
  EXPECT_FAILS(Delete("job", false), kFailedPrecondition, "--force");
  EXPECT_OK(End(trainer));
  EXPECT_OK(Delete("job", true));
  EXPECT_FAILS(End(trainer), kAborted, "was deleted");
  EXPECT_TRUE(LastCommand().has_drop_shard());
  EXPECT_FAILS(Delete("job", true), kNotFound);
  EXPECT_TRUE(Next(Attach(AttachOf(0, 1, "b"))).admitted().needs_weights());
  EXPECT_NE(Job().id(), id);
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
    ASSERT_TRUE(Mentions(peers_[trainers[0]].pulse.waiting_for(), "the pushes of trainer 1"));
    Pass(kTick);
  }
  EXPECT_FAILS(End(trainers[0]), kDeadlineExceeded, "the pushes of trainer 1");
  EXPECT_EQ(peers_[trainers[1]].inbox.back().decision().outcome(), v1::OUTCOME_VOID);
}

TEST_F(ClusterTest, AMoveFailsIfATakerLosesItsCopyBeforeTheSwitch) {
  Lose(Start(1)[0]);
  for (const PeerId donor : daemons_) peers_[donor].frozen = true;
  const PeerId taker = Join();
  ASSERT_EQ(Job().phase(), "moving");
  v1::DaemonMessage message;
  *message.mutable_stamp() = peers_[taker].commands.back().stamp();
  message.mutable_shard_lost()->set_code(static_cast<int>(absl::StatusCode::kDataLoss));
  Say(taker, message);
  message.mutable_shard_created();
  for (const PeerId donor : daemons_) Say(donor, message);
  EXPECT_TRUE(peers_[taker].commands.back().has_drop_shard());
  EXPECT_EQ(Job().phase(), "idle");
  EXPECT_EQ(Job().shards_size(), 2);
}

TEST_F(ClusterTest, AFailedLaunchIsNothingToAnotherToken) {
  const Caller alice{"alice", /*is_admin=*/false};
  Lose(Attach(AttachOf(0, 2), alice));
  EXPECT_FAILS(End(Attach(AttachOf(1, 2), alice)), kAborted, "before training began");
  EXPECT_FAILS(End(Attach(AttachOf(1, 2), {"root"})), kAborted, "before training began");
  v1::Attach attach = AttachOf(0, 1);
  EXPECT_TRUE(Next(Attach(attach, {"bob", /*is_admin=*/false})).has_admitted());
  attach.set_job("other");
  EXPECT_TRUE(Next(Attach(attach, {"root"})).has_admitted());
}

TEST_F(ClusterTest, AStoppingCoordinatorIsNamedEvenIfItHasNoShard) {
  Start(1);
  v1::DaemonMessage message = HelloOf(Open(), /*memory_bytes=*/1);
  message.mutable_hello()->mutable_endpoint()->set_is_coordinator(true);
  const PeerId own = peers_.rbegin()->first;
  Say(own, message);
  message.set_stopping(true);
  Say(own, message);
  *message.mutable_stamp() = LastCommand().stamp();
  message.set_parked(true);
  for (const PeerId daemon : daemons_) Say(daemon, message);
  ASSERT_EQ(Job().waiting_for_size(), 1);
  EXPECT_EQ(Job().waiting_for(0), "the coordinator to start again");
}

v1::Attach Joiner(PeerId peer, const std::string& group_settings, const std::string& run = "") {
  v1::Attach attach;
  attach.set_launch(std::to_string(peer));
  attach.set_elastic(true);
  attach.set_group_settings(group_settings);
  attach.set_run(run);
  return attach;
}

TEST(FollowersTest, AJoinerWithOtherValuesFollowsThoseWhoReturnAfterIt) {
  server::Membership membership;
  ASSERT_OK(membership.Arrive(1, Joiner(1, "lr 2")));
  EXPECT_FAILS(membership.Arrive(9, Joiner(9, "lr 3")), kFailedPrecondition, "with lr 2");
  ASSERT_OK(membership.Arrive(2, Joiner(2, "lr 1", "run")));
  ASSERT_OK(membership.Arrive(3, Joiner(3, "lr 1")));
  membership.Admit();
  EXPECT_TRUE(membership.Find(1)->must_follow);
  EXPECT_FALSE(membership.Find(2)->must_follow);
  EXPECT_FALSE(membership.Find(3)->must_follow);
}

TEST(FollowersTest, AFollowersOwnValuesAreNoStandard) {
  server::Membership membership;
  ASSERT_OK(membership.Arrive(1, Joiner(1, "")));
  membership.Admit();
  EXPECT_FALSE(membership.Find(1)->must_follow);
  for (const auto& [peer, values] :
       {std::pair<PeerId, std::string>{2, "lr 2"}, {3, "lr 1"}, {4, "lr 2"}}) {
    ASSERT_OK(membership.Arrive(peer, Joiner(peer, values)));
    membership.Admit();
    EXPECT_TRUE(membership.Find(peer)->must_follow);
  }
}

}  // namespace
}  // namespace zerod::test
