// Teams and amendments, as the coordinator sees them.
#include "common/messages.h"
#include "tests/cpp/server/cluster_fixture.h"

namespace zerod::test {
namespace {

class TeamsTest : public ClusterFixture {
 protected:
  PeerId AttachToTeam(uint32_t rank) {
    v1::Attach attach = AttachOf(rank, 1, "b");
    attach.set_elastic(true);
    attach.set_team("team");
    attach.set_team_size(2);
    return Attach(attach);
  }

  void StepAlone() {
    Seal(lone_);
    Measure();
    ASSERT_TRUE(Next(lone_).has_decision());
  }

  std::pair<PeerId, PeerId> AdmitTeam() {
    const std::pair team{AttachToTeam(0), AttachToTeam(1)};
    StepAlone();
    EXPECT_TRUE(Next(team.first).has_admitted() && Next(team.second).has_admitted());
    return team;
  }

  const PeerId lone_ = Start(1)[0];
};

TEST_F(TeamsTest, ATeamIsAdmittedOnlyWhenItIsWhole) {
  const PeerId first = AttachToTeam(0);
  StepAlone();
  EXPECT_TRUE(Quiet(first));
  const PeerId second = AttachToTeam(1);
  StepAlone();
  EXPECT_EQ(Next(first).admitted().trainers(), 3U);
  EXPECT_EQ(Next(second).admitted().trainers(), 3U);
}

TEST_F(TeamsTest, NobodyWaitsForTheTurnsOfARankThatIsDroppedAfterADecision) {
  v1::Attach attach = AttachOf(0, 1, "c");
  attach.set_elastic(true);
  attach.set_deterministic(true);
  const PeerId ordered = Attach(attach);
  const auto [first, second] = AdmitTeam();
  uint32_t micro_batch = 0;
  for (const PeerId trainer : {lone_, ordered, first, second}) {
    v1::TrainerMessage message;
    *message.mutable_seal()->mutable_commit() = CommitOf();
    v1::Share& share = *message.mutable_seal()->mutable_share();
    share.set_total(4);
    share.add_micro_batches()->set_index(micro_batch++);
    share.mutable_micro_batches(0)->set_weight(1);
    Say(trainer, message);
  }
  Lose(second);
  Measure();

  const v1::Decision decision = Next(lone_).decision();
  EXPECT_EQ(decision.outcome(), v1::OUTCOME_APPLIED);
  EXPECT_FAILS(End(first), kUnavailable, "its teammate");
  EXPECT_TRUE(decision.seat().count() == 2 || LastCommand().roster().is_void());
}

TEST_F(TeamsTest, TeamsOfTwoLaunchesEachSitInARow) {
  std::vector<PeerId> joiners;
  for (const uint32_t rank : {1, 0}) {
    for (const char* launch : {"b", "c"}) {
      v1::Attach attach = AttachOf(rank, 1, launch);
      attach.set_elastic(true);
      attach.set_team(launch);
      attach.set_team_size(2);
      joiners.push_back(Attach(attach));
    }
  }
  StepAlone();
  Ids seats;
  for (const PeerId joiner : joiners) seats.push_back(Next(joiner).admitted().seat().index());
  EXPECT_EQ(seats, (Ids{2, 4, 1, 3}));
}

TEST_F(TeamsTest, ATeamIsLostAsOne) {
  const auto [first, second] = AdmitTeam();
  Lose(first);
  EXPECT_FAILS(End(second), kUnavailable, "its teammate trainer 2");
  Seal(lone_);
  EXPECT_EQ(Next(lone_).decision().outcome(), v1::OUTCOME_VOID);
  StepAlone();
}

TEST_F(TeamsTest, NothingIsAppliedThatLacksTheShareOfOneThatLeft) {
  const auto [first, second] = AdmitTeam();
  Seal(first);
  Leave(second);
  Seal(lone_);
  EXPECT_EQ(Next(first).decision().outcome(), v1::OUTCOME_VOID);
  Seal(first);
  EXPECT_FAILS(End(first), kUnavailable, "a trainer of its team has left");
}

TEST_F(TeamsTest, ATeamMayLeaveBetweenSteps) {
  const auto [first, second] = AdmitTeam();
  Leave(first);
  Seal(lone_);
  Leave(second);
  Measure();
  EXPECT_EQ(Next(lone_).decision().outcome(), v1::OUTCOME_APPLIED);
}

TEST_F(TeamsTest, OneThatStaysBehindHoldsUpTheOthersForALeaseOnly) {
  const auto [first, second] = AdmitTeam();
  Leave(first);
  Pass(2 * kLease);
  EXPECT_OK(End(second));
  Seal(lone_);
  Pass(kLease + kTick);
  EXPECT_FAILS(End(second), kUnavailable, "a trainer of its team has left");
  EXPECT_TRUE(Next(lone_).has_decision());
}

TEST_F(TeamsTest, AWholeTeamTimesOutTogether) {
  const auto [first, second] = AdmitTeam();
  Seal(lone_);
  Pass(kStepTimeout + kTick);
  EXPECT_FAILS(End(first), kDeadlineExceeded);
  EXPECT_FAILS(End(second), kDeadlineExceeded);
}

class OnlyTeamTest : public ClusterFixture {
 protected:
  OnlyTeamTest() {
    for (uint32_t rank = 0; rank < 3; ++rank) {
      v1::Attach attach = AttachOf(rank, 3);
      attach.set_ephemeral(true);
      attach.set_team("team");
      attach.set_team_size(3);
      team_.push_back(Attach(attach));
    }
    for (const PeerId rank : team_) Offer(rank, {0, 1, 2});
    EndWrite(team_[0]);
    for (const PeerId rank : team_) peers_[rank].inbox.clear();
  }

  std::vector<PeerId> team_;
};

TEST_F(OnlyTeamTest, TheRestStayAndHearWhoWentFirstButTakeNoStep) {
  Seal(team_[0]);
  Lose(team_[2]);
  EXPECT_EQ(Next(team_[0]).decision().outcome(), v1::OUTCOME_VOID);
  Leave(team_[0]);
  Seal(team_[1]);
  EXPECT_EQ(Next(team_[1]).decision().outcome(), v1::OUTCOME_VOID);
  Pass(2 * kStepTimeout);
  EXPECT_OK(End(team_[1]));
  EXPECT_TRUE(peers_[team_[1]].heartbeat_reply.team_loss().starts_with("trainer 3 (rank 2,"));
  EXPECT_EQ(Job().step(), 0U);
}

class AmendmentsTest : public ClusterFixture {
 protected:
  static v1::JobSpec Longer() { return Spec({{{8}, 2}, {{8}, 2}, {{2}, 0, kBuffer}, {{4}}}); }

  void Amend(PeerId trainer, const std::vector<int>& sources = {0, 1, 2, -1},
             const v1::JobSpec& spec = Longer()) {
    v1::TrainerMessage message;
    *message.mutable_amend()->mutable_spec() = spec;
    message.mutable_amend()->mutable_sources()->Add(sources.begin(), sources.end());
    Say(trainer, message);
  }

  void Answer(PeerId daemon, const absl::Status& status = absl::OkStatus()) {
    v1::DaemonMessage message;
    *message.mutable_stamp() = peers_[daemon].commands.back().stamp();
    *message.mutable_shard_created()->mutable_error() = ToProto(status);
    Say(daemon, message);
  }
};

TEST_F(AmendmentsTest, ADaemonWithoutRoomLeavesTheJobAsItWas) {
  const PeerId trainer = Start(1)[0];
  peers_[daemons_[1]].frozen = true;
  Amend(trainer);
  EXPECT_EQ(Job().phase(), "amending");
  Answer(daemons_[1], absl::ResourceExhaustedError("no room"));
  EXPECT_FAILS(FromProto(Next(trainer).amended().error()), kResourceExhausted, "no room");
  EXPECT_TRUE(LastCommand().has_replace_shard() && !LastCommand().replace_shard().commit());
  EXPECT_EQ(Job().parameters(), 16U);
}

TEST_F(AmendmentsTest, TensorsWhoseWritersWereLostMustBeWrittenByTheNext) {
  const PeerId first = Start(1)[0];
  Amend(first);
  for (PeerId daemon : daemons_) Answer(daemon);
  EXPECT_EQ(IdsOf(Next(first).amended().admitted().unwritten()), Ids{3});
  Seal(first);
  EXPECT_FAILS(End(first), kFailedPrecondition, "Seal came out of order");

  v1::Attach attach = AttachOf(0, 1, "b");
  *attach.mutable_spec() = Longer();
  const PeerId second = Attach(attach);
  EXPECT_EQ(IdsOf(Next(second).admitted().unwritten()), Ids{3});
  Offer(second, {3});
  EndWrite(second);
  Seal(second);
  EXPECT_OK(End(second));
}

TEST_F(AmendmentsTest, GroupSettingsAreComparedOnlyWithThoseOfAsManyGroups) {
  v1::JobSpec spec = AttachOf(0, 1).spec();
  const auto attach = [&](const std::string& launch, const std::string& group_settings,
                          const std::string& run = "") {
    v1::Attach message = AttachOf(0, 1, launch);
    *message.mutable_spec() = spec;
    message.set_elastic(true);
    message.set_group_settings(group_settings);
    message.set_cohort(run);
    return Attach(message);
  };
  const PeerId first = attach("a", "lr 1");
  const std::string run = Next(first).admitted().cohort();
  const auto amend = [&](uint32_t groups) {
    spec.set_groups(groups);
    Amend(first, {0, 1, 2}, spec);
    for (PeerId daemon : daemons_) Answer(daemon);
  };
  Offer(first, {0, 1, 2});
  EndWrite(first);

  amend(1);
  EXPECT_FAILS(End(attach("b", "lr 2")), kFailedPrecondition, "lr 1, but this trainer has lr 2");
  amend(2);
  EXPECT_OK(End(attach("c", "lr 1 and 3")));
  EXPECT_OK(End(attach("d", "lr 1 and 4")));
  EXPECT_OK(End(attach("e", "")));
  EXPECT_OK(End(attach("f", "lr 1 and 5", run)));
  EXPECT_FAILS(End(attach("g", "lr 1 and 4")), kFailedPrecondition, "trained with lr 1 and 5");
}

TEST_F(AmendmentsTest, ATensorThatNoSourceNamesIsRemoved) {
  const PeerId trainer = Start(1)[0];
  Amend(trainer, {1, 2}, Spec({{{8}, 2}, {{2}, 0, kBuffer}}));
  for (PeerId daemon : daemons_) Answer(daemon);
  EXPECT_OK(FromProto(Next(trainer).amended().error()));
  EXPECT_EQ(Job().parameters(), 8U);
}

TEST_F(AmendmentsTest, MembersMustAgree) {
  const std::vector<PeerId> trainers = Start(2);
  Amend(trainers[0]);
  Amend(trainers[1], {1, 0, 2, -1});
  for (PeerId trainer : trainers) {
    EXPECT_FAILS(FromProto(Next(trainer).amended().error()), kFailedPrecondition, "another way");
  }
}

TEST_F(AmendmentsTest, EachSourceMustExistAndKeepItsForm) {
  for (const std::vector<int>& sources : std::vector<std::vector<int>>{
           {0, 1, 2}, {0, 0, 2, -1}, {0, -1, 2, 1}, {0, 1, 2, 3}, {0, 1, 2, -2}}) {
    const PeerId trainer = Start(1)[0];
    Amend(trainer, sources);
    EXPECT_FAILS(End(trainer), kInvalidArgument);
    ASSERT_OK(Delete("job", /*force=*/true));
  }
}

}  // namespace
}  // namespace zerod::test
