// The parts of a job that admit, remove and wait for its trainers, each without the job.
#include <gtest/gtest.h>

#include "server/coordinator/job/admissions.h"
#include "server/coordinator/job/membership.h"
#include "server/coordinator/job/removals.h"
#include "server/coordinator/job/waits.h"
#include "tests/cpp/server/job_parts_fixture.h"

namespace zerod::test {
namespace {

v1::Attach AttachInPair(uint32_t rank) {
  v1::Attach attach = AttachOf(rank, 1);
  attach.set_team("pair");
  attach.set_team_size(2);
  return attach;
}

using MembershipAloneTest = JobComponentsTest;

TEST_F(MembershipAloneTest, TheLargestQuorumCountsUntilThereAreMembers) {
  ASSERT_OK(membership_.Arrive(11, AttachOf(0, 1)));
  ASSERT_OK(membership_.Arrive(12, AttachOf(1, 3)));
  EXPECT_EQ(membership_.Missing(), 1U);
  EXPECT_FALSE(membership_.HasQuorum());
  ASSERT_OK(membership_.Arrive(13, AttachOf(2, 1)));
  EXPECT_TRUE(membership_.HasQuorum());
  membership_.Admit();
  ASSERT_OK(membership_.Arrive(14, AttachOf(3, 8)));
  EXPECT_TRUE(membership_.HasQuorum());
}

TEST_F(MembershipAloneTest, AJoinerWaitsForItsTeamAndSeatsCloseUpWhenAMemberGoes) {
  ASSERT_OK(membership_.Arrive(11, AttachInPair(1)));
  ASSERT_OK(membership_.Arrive(12, AttachOf(2, 1)));
  EXPECT_EQ(PeersOf(membership_.Admit()), Peers{12});
  ASSERT_OK(membership_.Arrive(13, AttachInPair(0)));
  EXPECT_EQ(PeersOf(membership_.Admit()), (Peers{13, 11}));
  EXPECT_EQ(membership_.SeatOf(*membership_.Find(11)).index(), 2U);
  membership_.Erase(12);
  const v1::Seat seat = membership_.SeatOf(*membership_.Find(11));
  EXPECT_EQ(seat.index(), 1U);
  EXPECT_EQ(seat.count(), 2U);
}

TEST_F(MembershipAloneTest, OnceATrainerHasReturnedTheOthersGetOneLeaseMore) {
  membership_.AwaitReturns(2);
  membership_.TickReturns(server::kLeasesOfGrace / 2 * kLease);
  ASSERT_OK(membership_.Arrive(11, AttachOf(0, 1)));
  membership_.TickReturns(kLease - kTick);
  EXPECT_EQ(membership_.returning(), 2U);
  membership_.TickReturns(kTick);
  EXPECT_EQ(membership_.returning(), 0U);
}

TEST_F(MembershipAloneTest, AStepIsHeldOnlyByAMemberThatCanStillSeal) {
  server::Trainer& member = AddMember(11);
  EXPECT_FALSE(membership_.IsStepHeld());
  member.holds_step = true;
  EXPECT_TRUE(membership_.IsStepHeld());
  member.silent = kLease;
  EXPECT_FALSE(membership_.IsStepHeld());
  member.silent = absl::ZeroDuration();
  member.team_loss = "its teammate left";
  EXPECT_FALSE(membership_.IsStepHeld());
}

class AdmissionsAloneTest : public JobComponentsTest {
 protected:
  // Attaches a trainer of the present cohort that would resume at the present stamp.
  void AttachResuming(PeerId peer) {
    v1::Attach attach = AttachOf(peer, 1);
    attach.set_cohort(admissions_.cohort().id());
    *attach.mutable_resumes() = ledger_.state().stamp;
    Must(admissions_.OnAttach(peer, attach));
  }

  void AttachAndAdmit(PeerId peer) {
    Must(admissions_.OnAttach(peer, AttachOf(peer, 1)));
    admissions_.Welcome(admissions_.Admit());
  }

  server::Admissions admissions_{common_, saves_, {}};
};

TEST_F(AdmissionsAloneTest, AnotherModelFailsTheWholeLaunchBeforeTrainingBegins) {
  ASSERT_OK(admissions_.OnAttach(11, AttachOf(0, 3)));
  v1::Attach other = AttachOf(1, 3);
  *other.mutable_spec() = Spec({{{4}, 2}});
  EXPECT_FAILS(admissions_.OnAttach(12, other), kFailedPrecondition, "rank 1");
  EXPECT_TRUE(membership_.empty());
  EXPECT_FAILS(EndOf(11), kFailedPrecondition, "rank 1");
  EXPECT_FAILS(failed_launches_.Check({}, AttachOf(2, 3)), kFailedPrecondition, "rank 1");
  EXPECT_OK(failed_launches_.Check({}, AttachOf(2, 3, "another launch")));
}

TEST_F(AdmissionsAloneTest, AfterOthersHaveJoinedFurtherJoinersWaitForAStepThatCounts) {
  AttachAndAdmit(11);
  ASSERT_OK(admissions_.OnAttach(12, AttachOf(12, 1)));
  EXPECT_EQ(PeersOf(admissions_.AdmitAtDecision(v1::OUTCOME_VOID, /*has_room=*/true)), Peers{12});
  ASSERT_OK(admissions_.OnAttach(13, AttachOf(13, 1)));
  EXPECT_TRUE(admissions_.AdmitAtDecision(v1::OUTCOME_VOID, /*has_room=*/true).empty());
  EXPECT_TRUE(admissions_.AdmitAtDecision(v1::OUTCOME_APPLIED, /*has_room=*/false).empty());
  EXPECT_EQ(PeersOf(admissions_.AdmitAtDecision(v1::OUTCOME_APPLIED, /*has_room=*/true)),
            Peers{13});
}

TEST_F(AdmissionsAloneTest, OnlyAJoinerThatResumesEntersTheOpenAttemptAndOnlyBesideMembers) {
  AttachAndAdmit(11);
  ASSERT_OK(admissions_.OnAttach(12, AttachOf(12, 1)));
  AttachResuming(13);
  EXPECT_EQ(PeersOf(admissions_.AdmitResuming()), Peers{13});
  AttachResuming(14);
  membership_.Erase(11);
  membership_.Erase(13);
  EXPECT_TRUE(admissions_.AdmitResuming().empty());
}

TEST_F(AdmissionsAloneTest, AJoinerCannotResumeAfterAWriteOrAStepThatItHasMissed) {
  AttachAndAdmit(11);
  AttachResuming(12);
  ledger_.RaiseTerm();
  ledger_.FinishWrite({}, std::nullopt);
  AttachResuming(13);
  admissions_.RefuseOutdated(0);
  EXPECT_FAILS(EndOf(12), kFailedPrecondition, "other weights");
  EXPECT_OK(EndOf(13));
  admissions_.RefuseOutdated(1);
  EXPECT_FAILS(EndOf(13), kFailedPrecondition, "other weights");
}

class RemovalsAloneTest : public JobComponentsTest {
 protected:
  RemovalsAloneTest() { PlaceAndWrite(); }

  // Admits the team of the trainers 11 and 12.
  void AddPair() {
    for (const PeerId peer : {11, 12}) Must(membership_.Arrive(peer, AttachInPair(peer)));
    membership_.Admit();
  }

  void Lose(PeerId peer) {
    removals_.Remove(*membership_.Find(peer), absl::UnavailableError("it crashed"));
  }

  bool IsVoid() const { return attempt_.RosterCommand().roster().is_void(); }

  server::Attempt attempt_{common_};
  server::Admissions admissions_{common_, saves_, {}};
  server::Removals removals_{common_, admissions_, attempt_};
};

TEST_F(RemovalsAloneTest, LeavingMakesTheAttemptVoidOnlyAfterAPushInIt) {
  v1::Leave pushed;
  pushed.set_pushed(true);
  ASSERT_OK(removals_.OnLeave(AddMember(11), {}, /*in_open_attempt=*/true));
  ASSERT_OK(removals_.OnLeave(AddMember(12), pushed, /*in_open_attempt=*/false));
  EXPECT_FALSE(IsVoid());
  ASSERT_OK(removals_.OnLeave(AddMember(13), pushed, /*in_open_attempt=*/true));
  EXPECT_TRUE(IsVoid());
  EXPECT_TRUE(membership_.empty());
}

TEST_F(RemovalsAloneTest, ALostMembersTeammateIsDroppedIfOthersTrainOn) {
  AddPair();
  AddMember(13);
  Lose(11);
  EXPECT_FAILS(EndOf(11), kUnavailable, "it crashed");
  EXPECT_FAILS(EndOf(12), kUnavailable, "its teammate trainer 1");
  EXPECT_EQ(PeersOf(membership_.members()), Peers{13});
  EXPECT_TRUE(IsVoid());
}

TEST_F(RemovalsAloneTest, TheRestOfTheOnlyTeamStaysAndItsSealIsRejectedAtOnce) {
  AddPair();
  server::Trainer& teammate = *membership_.Find(12);
  teammate.Become(TrainerState::kSealed);
  Lose(11);
  ASSERT_EQ(PeersOf(membership_.members()), Peers{12});
  EXPECT_EQ(LastTo(12).decision().outcome(), v1::OUTCOME_VOID);
  EXPECT_TRUE(Mentions(LastTo(12).decision().reason(), "it crashed"));
  EXPECT_EQ(teammate.state, TrainerState::kComputing);
  EXPECT_EQ(ledger_.state().stamp.attempt(), 0U);
}

TEST_F(RemovalsAloneTest, AMemberThatAMoveHasDisplacedKeepsItsPlaceAndVoidsNothing) {
  AddPair();
  membership_.Find(11)->is_displaced = true;
  Lose(11);
  ASSERT_EQ(PeersOf(membership_.members()), Peers{12});
  EXPECT_EQ(membership_.Find(12)->team_loss, "");
  EXPECT_FALSE(IsVoid());
  membership_.Tick(kLease - kTick);
  EXPECT_TRUE(membership_.HasReservedPlace());
  membership_.Tick(kTick);
  EXPECT_FALSE(membership_.HasReservedPlace());
}

class WaitsAloneTest : public RemovalsAloneTest {
 protected:
  // Time passes, in which only the `alive` trainers send heartbeats.
  void Pass(absl::Duration time, const Peers& alive) {
    for (; time > absl::ZeroDuration(); time -= kTick) {
      for (const PeerId peer : alive) {
        if (server::Trainer* const trainer = membership_.Find(peer)) trainer->silent = {};
      }
      waits_.Tick(kTick, [this](const absl::Status& error) { timeout_ = error; });
    }
  }

  server::Reconfiguration reconfiguration_{shards_, readers_};
  server::Mover mover_{common_, attempt_, admissions_};
  server::Recovery recovery_{common_, reconfiguration_, mover_, /*was_live=*/false,
                             [](const absl::Status& why) { ADD_FAILURE() << why; }};
  server::Waits waits_{common_, attempt_, reconfiguration_, recovery_, removals_};
  absl::Status timeout_;
};

TEST_F(WaitsAloneTest, ASilentMemberOutlastsItsLeaseUntilItHoldsSomeoneUp) {
  server::Trainer& alive = AddMember(11);
  AddMember(12);
  Pass(2 * kLease, {11});
  EXPECT_OK(EndOf(12));
  alive.Become(TrainerState::kSealed);
  Pass(kLease / 2, {11});
  EXPECT_FAILS(EndOf(12), kAborted, "its lease lapsed");
  EXPECT_EQ(PeersOf(membership_.members()), Peers{11});
}

TEST_F(WaitsAloneTest, AWholeStepTimeoutOfWaitingIsReportedAndOnlyTheLateAreRemoved) {
  AddMember(11).Become(TrainerState::kSealed);
  const std::string late = AddMember(12).Name();
  Pass(kStepTimeout - kTick, {11, 12});
  EXPECT_OK(timeout_);
  Pass(kTick, {11, 12});
  EXPECT_FAILS(timeout_, kDeadlineExceeded, "(step_timeout_s) for " + late);
  waits_.RemoveLate(timeout_);
  EXPECT_EQ(PeersOf(membership_.members()), Peers{11});
}

TEST_F(WaitsAloneTest, AJoinerWhoseQuorumNeverComesIsRemovedAndToldWhatWasMissing) {
  phase_ = server::JobPhase::kGathering;
  ASSERT_OK(membership_.Arrive(11, AttachOf(0, 3)));
  Pass(kStepTimeout, {11});
  EXPECT_FAILS(EndOf(11), kDeadlineExceeded, "2 more trainers to reach min_trainers");
  EXPECT_OK(timeout_);
}

TEST_F(WaitsAloneTest, ThePhraseNamesTheFirstFewAndTheStatusNamesAllOnceSomeoneWaits) {
  for (PeerId peer = 11; peer <= 18; ++peer) AddMember(peer);
  v1::JobStatus computing;
  waits_.Describe(computing);
  EXPECT_EQ(computing.trainers_size(), 8);
  EXPECT_EQ(computing.waiting_for_size(), 0);

  membership_.Find(11)->Become(TrainerState::kSealed);
  v1::JobStatus waiting;
  waits_.Describe(waiting);
  EXPECT_EQ(waiting.waiting_for_size(), 7);
  EXPECT_TRUE(Mentions(waits_.Phrase(), membership_.Find(15)->Name() + " and 3 others"));
}

}  // namespace
}  // namespace zerod::test
