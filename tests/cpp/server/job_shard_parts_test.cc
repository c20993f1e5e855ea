// The parts of a job that command, move, amend and recover its shards, each without the job.
#include <gtest/gtest.h>

#include <set>

#include "common/messages.h"
#include "server/coordinator/job/amendment.h"
#include "server/coordinator/job/journal.h"
#include "server/coordinator/job/mover.h"
#include "server/coordinator/job/recovery.h"
#include "server/coordinator/job/shard_set.h"
#include "server/coordinator/placement/copies.h"
#include "tests/cpp/server/job_parts_fixture.h"

namespace zerod::test {
namespace {

// The daemons have the ids "id1" and "id2".
class JournalTest : public testing::Test {
 protected:
  using ShardState = server::Journal::ShardState;

  static v1::Stamp At(uint64_t attempt) {
    v1::Stamp stamp;
    stamp.set_attempt(attempt);
    return stamp;
  }

  void AddUpdate(uint64_t attempt) {
    v1::DaemonCommand command;
    *command.mutable_stamp() = At(attempt);
    command.mutable_update();
    journal_.Add(command, placement_);
  }

  const v1::Placement placement_ = SetupOn({1, 2}).placement;
  server::Journal journal_;
};

TEST_F(JournalTest, ACommandIsPendingUntilEveryShardHasConfirmedItsStamp) {
  AddUpdate(5);
  journal_.Confirm("id1", At(5));
  journal_.Confirm("id2", At(4));
  EXPECT_TRUE(journal_.is_busy());
  EXPECT_FALSE(journal_.Awaits("id1"));
  EXPECT_TRUE(journal_.Awaits("id2"));
  journal_.Confirm("id2", At(5));
  EXPECT_FALSE(journal_.is_busy());
  EXPECT_FALSE(journal_.pending().has_value());
  EXPECT_EQ(journal_.last_change().attempt(), 5U);
}

TEST_F(JournalTest, OnlyALiveShardThatIsOneCommandBehindCanCatchUp) {
  journal_.NoteChange(At(4));
  AddUpdate(5);
  EXPECT_EQ(journal_.Classify(At(3), /*is_live=*/true), ShardState::kOutdated);
  EXPECT_EQ(journal_.Classify(At(4), /*is_live=*/true), ShardState::kLacksPending);
  EXPECT_EQ(journal_.Classify(At(4), /*is_live=*/false), ShardState::kOutdated);
  EXPECT_EQ(journal_.Classify(At(5), /*is_live=*/false), ShardState::kCurrent);
}

TEST_F(JournalTest, TheNextCoordinatorAwaitsThePendingCommandOfEveryShardThatIsNotLost) {
  journal_.NoteChange(At(4));
  AddUpdate(5);
  journal_.Confirm("id1", At(5));
  v1::StoredJob::Parked record;
  *record.mutable_placement() = placement_;
  record.add_shards();
  record.add_shards()->set_is_lost(true);
  journal_.Save(record);
  const server::Journal next(record);
  EXPECT_TRUE(next.Awaits("id1"));
  EXPECT_FALSE(next.Awaits("id2"));
  EXPECT_EQ(next.Classify(At(3), /*is_live=*/true), ShardState::kOutdated);
  EXPECT_EQ(next.Classify(At(4), /*is_live=*/true), ShardState::kLacksPending);
}

TEST_F(JournalTest, ASavedFileStaysValidThroughUnparkingAndUntilTheNextChange) {
  journal_.NoteParked();
  journal_.NoteSaved("id1", true);
  journal_.AwaitUnparking(At(4), placement_);
  journal_.Confirm("id1", At(4));
  EXPECT_TRUE(journal_.is_busy());
  journal_.Confirm("id2", At(4));
  EXPECT_FALSE(journal_.is_busy());
  EXPECT_TRUE(journal_.is_unchanged());
  EXPECT_TRUE(journal_.IsSaved("id1"));
  AddUpdate(5);
  EXPECT_FALSE(journal_.is_unchanged());
  EXPECT_FALSE(journal_.IsSaved("id1"));
}

class ShardSetAloneTest : public JobComponentsTest {
 protected:
  void AnnounceUpdate() {
    ledger_.RaiseAttempt();
    v1::DaemonCommand command;
    command.mutable_update();
    shards_.Announce(command);
  }
};

TEST_F(ShardSetAloneTest, AShardCanBeSparedOnlyWhileItsChunksHaveOtherCopies) {
  PlaceAndWrite(/*replicas=*/2);
  EXPECT_TRUE(shards_.CanSpare(0));
  EXPECT_TRUE(shards_.CanSpare(1));
  EXPECT_FALSE(shards_.HasLost());
  shards_.MarkLost(0);
  EXPECT_FALSE(shards_.CanSpare(1));
}

TEST_F(ShardSetAloneTest, ALostShardIsDroppedAndThenNeitherToldNorAwaited) {
  PlaceAndWrite(/*replicas=*/2, /*is_journaled=*/true);
  shards_.MarkLost(0);
  AnnounceUpdate();
  shards_.AwaitAll();
  EXPECT_EQ(Commands(), (Lines{"1 drop_shard", "2 update"}));
  EXPECT_FALSE(shards_.Awaits(0));
  EXPECT_TRUE(shards_.Awaits(1));
  EXPECT_TRUE(shards_.journal().is_busy());
  shards_.Confirm(1, ledger_.state().stamp);
  EXPECT_FALSE(shards_.journal().is_busy());
}

TEST_F(ShardSetAloneTest, AShardThatHasMissedThePendingCommandIsTakenBackOnlyIfItIsLive) {
  PlaceAndWrite(/*replicas=*/1, /*is_journaled=*/true);
  v1::Hello parked = HelloOf(2).hello();
  v1::Hello live = parked;
  *parked.add_parked() = *live.add_live() = ledger_.state().stamp;
  shards_.MarkAbsent(1);
  AnnounceUpdate();
  EXPECT_EQ(Commands(), Lines{"1 update"});
  EXPECT_FALSE(shards_.TakeBack(1, 7, parked));
  EXPECT_EQ(shards_.Absent(), std::vector<size_t>{1});
  EXPECT_TRUE(shards_.TakeBack(1, 7, live));
  EXPECT_EQ(Commands(), (Lines{"7 update", "7 park"}));
  EXPECT_TRUE(shards_.Absent().empty());
}

TEST_F(ShardSetAloneTest, AFillCountsOnlyUnderTheStampOfTheLastRoles) {
  PlaceAndWrite(/*replicas=*/2);
  server::JobSetup setup = shards_.setup();
  for (v1::Placement::Range& range : *setup.placement.mutable_ranges()) {
    range.mutable_filling()->Swap(range.mutable_backups());
  }
  shards_.Replace(setup);
  shards_.AssignRoles();
  const v1::Stamp earlier = ledger_.state().stamp;
  ledger_.RaiseStamp();
  shards_.AssignRoles();
  EXPECT_FALSE(shards_.OnFilled(0, ledger_.state().stamp));
  EXPECT_FALSE(shards_.OnFilled(1, earlier));
  EXPECT_EQ(server::FewestCopies(shards_.setup()), 1U);
  EXPECT_TRUE(shards_.OnFilled(1, ledger_.state().stamp));
  EXPECT_EQ(server::FewestCopies(shards_.setup()), 2U);
}

class MoverAloneTest : public JobComponentsTest {
 protected:
  // Returns the daemons that the job would have after the move that begins now, or none.
  std::set<PeerId> PlannedDaemons() {
    const std::optional<server::Reconfiguration::Plan> plan = mover_.Plan();
    return plan ? plan->next.Daemons() : std::set<PeerId>();
  }

  server::Attempt attempt_{common_};
  server::Admissions admissions_{common_, saves_, {}};
  server::Mover mover_{common_, attempt_, admissions_};
};

TEST_F(MoverAloneTest, AMoveIsPlannedOnlyWhenDueAndNeverToADaemonThatIsAvoided) {
  PlaceAndWrite();
  AddCandidate(3);
  EXPECT_TRUE(PlannedDaemons().empty());
  mover_.Avoid(3);
  mover_.MarkDue();
  EXPECT_TRUE(PlannedDaemons().empty());
  EXPECT_FALSE(mover_.is_due());
  mover_.StopAvoiding(3);
  mover_.MarkDue();
  EXPECT_EQ(PlannedDaemons(), (std::set<PeerId>{1, 2, 3}));
}

TEST_F(MoverAloneTest, AMoveIsTriedAgainWithoutAFullDaemonAndFailsOnceNoneIsLeft) {
  PlaceAndWrite();
  AddCandidate(3);
  AddCandidate(4);
  mover_.Request();
  ASSERT_EQ(PlannedDaemons(), (std::set<PeerId>{1, 2, 3, 4}));
  mover_.Finish(absl::ResourceExhaustedError("no room"), /*full=*/{3});
  EXPECT_OK(mover_.TakeError());
  ASSERT_EQ(PlannedDaemons(), (std::set<PeerId>{1, 2, 4}));
  mover_.Finish(absl::ResourceExhaustedError("no room"), /*full=*/{4});
  EXPECT_FALSE(mover_.is_due());
  EXPECT_FAILS(mover_.TakeError(), kResourceExhausted, "cannot move");
  EXPECT_OK(mover_.TakeError());
}

TEST_F(MoverAloneTest, AMoveThatWaitsAStepTimeoutForAStepIsReportedAndStaysDue) {
  PlaceAndWrite();
  const std::string name = AddMember(11).Name();
  mover_.Request();
  mover_.Tick(kStepTimeout - kTick);
  EXPECT_OK(mover_.TakeError());
  mover_.Tick(kTick);
  EXPECT_FAILS(mover_.TakeError(), kDeadlineExceeded, name);
  EXPECT_TRUE(mover_.is_due());
}

class RecoveryAloneTest : public MoverAloneTest {
 protected:
  // Suspends the job for a restart of daemon 1, which then goes. Daemon 2 has parked its shard.
  void SuspendForRestart() {
    recovery_.AddDeparture({.daemon = 1, .why = absl::UnavailableError("it stops"), .awaited = 1});
    ASSERT_TRUE(recovery_.TakeDueDeparture());
    recovery_.Park();
    phase_ = server::JobPhase::kSuspended;
    shards_.NoteAnswer(1);
    recovery_.LoseDaemon(1, "it has stopped", /*may_return=*/true);
  }

  absl::Status state_loss_;
  server::Reconfiguration reconfiguration_{shards_, readers_};
  server::Recovery recovery_{common_, reconfiguration_, mover_, /*was_live=*/false,
                             [this](const absl::Status& why) { state_loss_ = why; }};
};

TEST_F(RecoveryAloneTest, AfterALossTheMembersAreSentAwayAndBackupsServeUnderANewStamp) {
  PlaceAndWrite(/*replicas=*/2);
  AddMember(11);
  const v1::Stamp before = ledger_.state().stamp;
  recovery_.LoseDaemon(1, "it crashed", /*may_return=*/false);
  EXPECT_FAILS(EndOf(11), kUnavailable, "it has other copies");
  EXPECT_EQ(membership_.returning(), 1U);
  EXPECT_TRUE(recovery_.BlocksAdmission());
  recovery_.Regroup(attempt_.RosterCommand());
  EXPECT_EQ(Commands(), (Lines{"1 drop_shard", "2 assign_roles", "2 roster"}));
  EXPECT_GT(ledger_.state().stamp.term(), before.term());
  EXPECT_GT(ledger_.state().stamp.attempt(), before.attempt());
  EXPECT_FALSE(recovery_.BlocksAdmission());
  EXPECT_TRUE(mover_.is_due());
  EXPECT_OK(state_loss_);

  recovery_.LoseDaemon(2, "it crashed too", /*may_return=*/false);
  EXPECT_FAILS(state_loss_, kUnavailable, "it crashed too");
}

TEST_F(RecoveryAloneTest, ADepartureWaitsForAHeldStepUntilItsPatienceEnds) {
  PlaceAndWrite();
  AddMember(11).holds_step = true;
  recovery_.AddDeparture(
      {.daemon = 1, .why = absl::UnavailableError("it stops"), .patience = kLease, .awaited = 1});
  recovery_.Tick(kLease - kTick);
  EXPECT_FALSE(recovery_.TakeDueDeparture());
  EXPECT_OK(EndOf(11));
  recovery_.Tick(kTick);
  EXPECT_TRUE(recovery_.TakeDueDeparture());
  EXPECT_FAILS(EndOf(11), kUnavailable, "it stops");
  EXPECT_EQ(recovery_.stopping(), std::set<PeerId>{1});
}

TEST_F(RecoveryAloneTest, ASuspensionLastsUntilTheOnlyCopyIsBack) {
  PlaceAndWrite();
  SuspendForRestart();
  recovery_.Tick(100 * kLease);
  EXPECT_FALSE(recovery_.GiveUpOnAbsent());
  EXPECT_FALSE(recovery_.EndSuspension());
  v1::Hello hello = HelloOf(1).hello();
  *hello.add_parked() = ledger_.state().stamp;
  EXPECT_TRUE(recovery_.OnHello(7, hello));
  EXPECT_TRUE(recovery_.EndSuspension());
  EXPECT_EQ(shards_.setup().Daemons(), (std::set<PeerId>{2, 7}));
  EXPECT_OK(state_loss_);
}

TEST_F(RecoveryAloneTest, TheStateIsLostIfItsDaemonReturnsWithoutTheOnlyCopy) {
  PlaceAndWrite();
  SuspendForRestart();
  EXPECT_FALSE(recovery_.OnHello(7, HelloOf(3).hello()));
  EXPECT_OK(state_loss_);
  EXPECT_FALSE(recovery_.OnHello(8, HelloOf(1).hello()));
  EXPECT_FAILS(state_loss_, kUnavailable, "came back without its part");
}

class AmendmentAloneTest : public JobComponentsTest {
 protected:
  AmendmentAloneTest() { PlaceAndWrite(); }

  // Returns an amendment that appends a trainable tensor of so many elements.
  static v1::Amend Appending(int64_t elements) {
    v1::Amend amend;
    *amend.mutable_spec() = Spec({{{8}, 2}, {{8}, 2}, {{2}, 0, kBuffer}, {{elements}, 2}});
    for (const int32_t source : {0, 1, 2, -1}) amend.add_sources(source);
    return amend;
  }

  server::Attempt attempt_{common_};
  server::Admissions admissions_{common_, saves_, {}};
  server::Removals removals_{common_, admissions_, attempt_};
  server::Amendment amendment_{common_, attempt_, admissions_, removals_};
};

TEST_F(AmendmentAloneTest, EveryMemberMustAskForTheSameChange) {
  ASSERT_OK(amendment_.OnAmend(AddMember(11), Appending(4)));
  server::Trainer& second = AddMember(12);
  second.Become(TrainerState::kSealed);
  EXPECT_FAILS(amendment_.CheckAgreement(), kFailedPrecondition, second.Name() + " did not");
  membership_.Erase(12);
  ASSERT_OK(amendment_.OnAmend(AddMember(13), Appending(4)));
  EXPECT_OK(amendment_.CheckAgreement());
  ASSERT_OK(amendment_.OnAmend(AddMember(14), Appending(6)));
  EXPECT_FAILS(amendment_.CheckAgreement(), kFailedPrecondition, "in another way");
}

TEST_F(AmendmentAloneTest, AfterAFailureOnlyThoseWhoAskedAreToldAndTheyHoldNoStep) {
  server::Trainer& asking = AddMember(11);
  asking.holds_step = true;
  ASSERT_OK(amendment_.OnAmend(asking, Appending(4)));
  AddMember(12).Become(TrainerState::kSealed);
  amendment_.Finish(absl::ResourceExhaustedError("no room"), /*full=*/{});
  EXPECT_FAILS(FromProto(LastTo(11).amended().error()), kResourceExhausted, "no room");
  EXPECT_EQ(asking.state, TrainerState::kComputing);
  EXPECT_FALSE(asking.holds_step);
  EXPECT_FALSE(LastTo(12).has_amended());
  EXPECT_EQ(membership_.Find(12)->state, TrainerState::kSealed);
  EXPECT_EQ(Commands(), Lines{});
}

TEST_F(AmendmentAloneTest, TheSwitchSendsJoinersAwayAndLeavesTheNewTensorToBeWritten) {
  ASSERT_OK(amendment_.OnAmend(AddMember(11), Appending(4)));
  ASSERT_OK(membership_.Arrive(12, AttachOf(12, 1)));
  attempt_.MarkVoid("a trainer was lost");
  const uint64_t term = ledger_.state().stamp.term();
  server::Reconfiguration::Plan plan;
  ASSERT_OK(amendment_.Prepare(plan));
  EXPECT_EQ(plan.next.layout.trainable_elements(), 20);
  EXPECT_EQ(plan.next.Daemons(), (std::set<PeerId>{1, 2}));
  EXPECT_OK(EndOf(12));

  amendment_.Switch(plan.next);
  shards_.Replace(plan.next);
  amendment_.Finish(absl::OkStatus(), /*full=*/{});
  EXPECT_FAILS(EndOf(12), kAborted, "have changed");
  EXPECT_GT(LastTo(11).stamp().term(), term);
  EXPECT_EQ(IdsOf(LastTo(11).amended().admitted().unwritten()), Ids{3});
  EXPECT_FALSE(attempt_.RosterCommand().roster().is_void());
}

}  // namespace
}  // namespace zerod::test
