// Who gets into a job.
#include "server/coordinator/job/membership.h"

#include "common/messages.h"
#include "tests/cpp/server/cluster_fixture.h"

namespace zerod::test {
namespace {

using AdmissionTest = ClusterFixture;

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
  EXPECT_EQ(peers_[first].heartbeat_reply.waiting_for(), "1 more trainer to reach min_trainers");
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
  EXPECT_FAILS(End(Attach(others[1])), kFailedPrecondition, "(no state)");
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

v1::Attach Joiner(PeerId peer, const std::string& group_settings, const std::string& run = "") {
  v1::Attach attach;
  attach.set_launch(std::to_string(peer));
  attach.set_elastic(true);
  attach.set_group_settings(group_settings);
  attach.set_cohort(run);
  return attach;
}

TEST(FollowersTest, AJoinerWithOtherValuesFollowsThoseWhoReturnAfterIt) {
  server::Outbox outbox;
  server::Membership membership(kLease, outbox);
  ASSERT_OK(membership.Arrive(1, Joiner(1, "lr 2")));
  EXPECT_FAILS(membership.Arrive(9, Joiner(9, "lr 3")), kFailedPrecondition, "with lr 2");
  ASSERT_OK(membership.Arrive(2, Joiner(2, "lr 1", "run")));
  ASSERT_OK(membership.Arrive(3, Joiner(3, "lr 1")));
  membership.Admit();
  EXPECT_TRUE(membership.Find(1)->must_follow);
  EXPECT_FALSE(membership.Find(2)->must_follow);
  EXPECT_FALSE(membership.Find(3)->must_follow);
}

TEST(FollowersTest, AFollowersOwnValuesAreNoReference) {
  server::Outbox outbox;
  server::Membership membership(kLease, outbox);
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
