// A job's ledger, write rounds and reconfigurations, each without the job.
#include <gtest/gtest.h>

#include "common/messages.h"
#include "server/coordinator/job/ledger.h"
#include "server/coordinator/job/reconfiguration.h"
#include "server/coordinator/job/write_round.h"
#include "tests/cpp/server/job_parts_fixture.h"

namespace zerod::test {
namespace {

using Progress = server::Reconfiguration::Progress;

class LedgerTest : public JobComponentsTest {
 protected:
  // The records that the ledger then writes.
  std::vector<std::optional<v1::StoredJob>> Store(const server::JobSetup& setup,
                                                  uint64_t generation = 0) {
    ledger_.Store(
        {setup, shards_.journal(), cohort_, v1::ForcedTransport::default_instance(), generation});
    std::vector<std::optional<v1::StoredJob>> records;
    for (const auto& [name, record] : std::exchange(outbox_, {}).records) records.push_back(record);
    return records;
  }

  server::Cohort cohort_;
};

TEST_F(LedgerTest, AJobThatIsNotJournaledIsStoredForItsCheckpointsAndNotForItsSteps) {
  EXPECT_TRUE(Store(shards_.setup()).empty());
  ledger_.FinishWrite({}, std::nullopt);
  EXPECT_EQ(Store(shards_.setup()).size(), 1U);
  ledger_.CountStep({.outcome = v1::OUTCOME_APPLIED}, 1);
  ledger_.RaiseAttempt();
  EXPECT_TRUE(Store(shards_.setup()).empty());
  ledger_.NoteCheckpoint("/saves/a", std::nullopt);
  const auto records = Store(shards_.setup());
  ASSERT_EQ(records.size(), 1U);
  EXPECT_EQ(records[0]->checkpoint(), "/saves/a");
  EXPECT_FALSE(records[0]->has_parked());
}

TEST_F(LedgerTest, AJournaledJobStoresEveryStampAndItsSetupOnlyWhenThatHasChanged) {
  server::JobSetup setup = shards_.setup();
  setup.is_journaled = true;
  ledger_.FinishWrite({}, std::nullopt);
  EXPECT_TRUE(Store(setup).at(0)->parked().has_spec());
  EXPECT_TRUE(Store(setup).empty());
  ledger_.RaiseAttempt();
  EXPECT_FALSE(Store(setup).at(0)->parked().has_spec());
  EXPECT_TRUE(Store(setup, /*generation=*/1).at(0)->parked().has_spec());
  ledger_.SetDescription("other");
  EXPECT_EQ(Store(setup, /*generation=*/1).at(0)->parked().spec().description(), "other");
}

TEST_F(LedgerTest, ARollbackPrefersThePeriodicDirectory) {
  v1::PeriodicSave periodic;
  periodic.set_directory("/periodic");
  for (const char* path : {"/own/a", "/periodic/b", "/own/c"})
    ledger_.NoteCheckpoint(path, periodic);
  EXPECT_EQ(ledger_.state().checkpoint, "/periodic/b");
}

using GrantTest = JobComponentsTest;

TEST_F(GrantTest, ALostWritersTensorsGoToTheNextMemberUnderANewTerm) {
  phase_ = server::JobPhase::kWriting;
  server::Attempt attempt(common_);
  server::WriteRound round(common_, attempt);
  v1::BeginWrite begin;
  *begin.mutable_tensors() = SetOf({0, 1, 2});
  ASSERT_OK(round.OnBeginWrite(AddMember(11), begin));
  server::Trainer& second = AddMember(12);
  ASSERT_OK(round.OnBeginWrite(second, begin));
  round.Begin();
  ASSERT_TRUE(round.Grant());
  EXPECT_TRUE(second.grant.Empty());
  const uint64_t term = ledger_.state().stamp.term();
  membership_.Erase(11);
  ASSERT_TRUE(round.Grant());
  EXPECT_EQ(second.grant.Ids(), (Ids{0, 1, 2}));
  EXPECT_GT(ledger_.state().stamp.term(), term);
  ASSERT_OK(round.OnEndWrite(second, {}));
  EXPECT_FALSE(ledger_.state().has_weights);
  EXPECT_FALSE(round.Grant());
  EXPECT_TRUE(ledger_.state().has_weights);
}

// Daemon 1 hands its chunks to 2, which has a shard, and to 3, which has none.
class ReconfigurationTest : public JobComponentsTest, public server::Reconfiguration::Purpose {
 protected:
  ReconfigurationTest() {
    machine_.Begin(*this, {SetupOn({2, 3}), {1, 2, 3}});
    EXPECT_EQ(Must(machine_.Advance()), Progress::kAdvanced);
    EXPECT_EQ(Commands(), (Lines{"2 create_shard", "3 create_shard"}));
    machine_.OnShardCreated(2, {});
    EXPECT_EQ(Must(machine_.Advance()), Progress::kWaiting);
  }

  absl::Status Prepare(server::Reconfiguration::Plan&) override { return absl::OkStatus(); }
  void Switch(const server::JobSetup&) override {}
  void Finish(const absl::Status& status, const std::set<PeerId>& full) override {
    status_ = status;
    full_ = full;
  }

  static v1::ShardCreated NoRoom() {
    v1::ShardCreated created;
    *created.mutable_error() = ToProto(absl::ResourceExhaustedError("no room"));
    return created;
  }

  server::Reconfiguration machine_{shards_, readers_};
  absl::Status status_ = absl::UnknownError("it has not finished");
  std::set<PeerId> full_;
};

TEST_F(ReconfigurationTest, TheShardsSwitchOnceAllAreBuilt) {
  machine_.OnShardCreated(3, {});
  EXPECT_EQ(Must(machine_.Advance()), Progress::kAdvanced);
  EXPECT_EQ(Commands(),
            (Lines{"1 drop_shard", "2 replace_shard commit", "3 replace_shard commit"}));
  EXPECT_FALSE(machine_.Abort(absl::AbortedError("too late")));
  machine_.OnShardCreated(2, {});
  EXPECT_EQ(Must(machine_.Advance()), Progress::kFinished);
  ASSERT_OK(status_);
  EXPECT_EQ(shards_.setup().Daemons(), (std::set<PeerId>{2, 3}));
}

TEST_F(ReconfigurationTest, AFailureToBuildChangesNothing) {
  machine_.OnShardCreated(3, NoRoom());
  EXPECT_EQ(Must(machine_.Advance()), Progress::kFinished);
  EXPECT_EQ(Commands(), (Lines{"1 replace_shard", "2 replace_shard", "3 drop_shard"}));
  EXPECT_FAILS(status_, kResourceExhausted, "no room");
  EXPECT_EQ(full_, std::set<PeerId>{3});
  EXPECT_EQ(shards_.setup().Daemons(), (std::set<PeerId>{1, 2}));
}

TEST_F(ReconfigurationTest, AFailureToSwitchLosesTheState) {
  machine_.OnShardCreated(3, {});
  EXPECT_EQ(Must(machine_.Advance()), Progress::kAdvanced);
  machine_.OnShardCreated(2, NoRoom());
  EXPECT_FAILS(machine_.Advance(), kResourceExhausted, "no room");
}

}  // namespace
}  // namespace zerod::test
