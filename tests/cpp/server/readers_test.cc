// Snapshots, saves and loads at the coordinator, event by event.
#include <algorithm>

#include "common/messages.h"
#include "tests/cpp/server/cluster_fixture.h"

namespace zerod::test {
namespace {

// The daemons may write under /root alone.
class ReadersTest : public ClusterFixture {
 protected:
  PeerId Read(v1::OpenRead open) {
    open.set_protocol_version(kProtocolVersion);
    open.set_job("job");
    open.set_timeout_s(20);
    v1::ReaderMessage message;
    *message.mutable_open() = open;
    const PeerId peer = Open();
    peers_[peer].frozen = true;
    Say(peer, message);
    return peer;
  }

  PeerId Snapshot() {
    v1::OpenRead open;
    open.set_read_masters(false);
    return Read(open);
  }

  PeerId Save(const std::string& directory, uint64_t member = 0, const std::string& state = "") {
    v1::OpenRead open;
    open.mutable_save()->set_directory(directory);
    open.mutable_save()->set_member_id(member);
    open.mutable_save()->set_latest(true);
    open.mutable_save()->set_states_hash(std::hash<std::string>()(state));
    const PeerId peer = Read(open);
    if (Last(peer).wants_states()) {
      v1::ReaderMessage message;
      message.mutable_states()->set_user_state(state);
      Say(peer, message);
    }
    return peer;
  }

  const v1::SnapshotCommand& Command() { return LastCommand().snapshot(); }

  static v1::SnapshotReport AnswerTo(const v1::SnapshotCommand& command) {
    v1::SnapshotReport report;
    report.set_snapshot(command.snapshot());
    if (command.has_pin()) report.set_pinned(true);
    if (command.has_write_part()) report.mutable_part();
    if (command.has_publish()) report.set_published(true);
    return report;
  }

  void Report(PeerId daemon, const v1::SnapshotReport& report) {
    v1::DaemonMessage message;
    *message.mutable_stamp() = LastCommand().stamp();
    *message.mutable_snapshot() = report;
    Say(daemon, message);
  }

  // Those that the last command went to carry it out.
  void Obey() {
    const v1::SnapshotCommand command = Command();
    Report(daemons_[0], AnswerTo(command));
    if (!command.has_publish()) Report(daemons_[1], AnswerTo(command));
  }

  v1::ReaderEvent Last(PeerId reader) {
    return peers_[reader].events.empty() ? v1::ReaderEvent() : peers_[reader].events.back();
  }

  void Step(PeerId trainer) {
    Seal(trainer);
    Measure();
    EXPECT_TRUE(Next(trainer).has_decision());
  }

  void BeginLoad(PeerId trainer) {
    v1::TrainerMessage message;
    *message.mutable_begin_write()->mutable_tensors() = SetOf({0, 1, 2});
    message.mutable_begin_write()->set_load(true);
    Say(trainer, message);
  }
};

TEST_F(ReadersTest, NothingIsPinnedWhileWeightsAreBeingWritten) {
  const PeerId trainer = Gather(1)[0];
  const PeerId impatient = Snapshot();
  Pass(absl::Seconds(20));
  EXPECT_FAILS(End(impatient), kDeadlineExceeded, "still being written");
  const PeerId reader = Snapshot();
  Offer(trainer, {0, 1, 2});
  EXPECT_EQ(Job().snapshots(), 0U);
  EndWrite(trainer);
  Report(daemons_[0], AnswerTo(Command()));
  EXPECT_FALSE(Last(reader).has_pinned());
  Report(daemons_[1], AnswerTo(Command()));
  EXPECT_EQ(Last(reader).pinned().spec().tensors_size(), 3);
}

TEST_F(ReadersTest, ASilentReaderLosesItsSnapshot) {
  Start(1);
  const PeerId reader = Snapshot();
  Obey();
  Pass(6 * kLease);
  EXPECT_FAILS(End(reader), kAborted, "silent");
  EXPECT_TRUE(Command().has_release());
}

TEST_F(ReadersTest, AMemberWithEditsWritesOnlyOnceEarlierSavesHaveEnded) {
  Start(1);
  const PeerId earlier = Save("/root/earlier");
  Obey();
  const v1::SnapshotCommand write = Command();
  v1::OpenRead open;
  open.mutable_save()->set_directory("/root/later");
  open.mutable_save()->set_member_id(1);
  open.mutable_save()->set_has_edits(true);
  const PeerId editor = Read(open);
  Obey();
  for (const PeerId daemon : daemons_) Report(daemon, AnswerTo(write));
  const auto is_pinned = [&] {
    return std::ranges::any_of(peers_[editor].events, &v1::ReaderEvent::has_pinned);
  };
  EXPECT_FALSE(is_pinned());
  Obey();
  EXPECT_TRUE(Last(earlier).has_saved());
  EXPECT_TRUE(is_pinned());
}

TEST_F(ReadersTest, SnapshotsAreBounded) {
  Start(1);
  for (size_t i = 0; i < kMaxSnapshots; ++i) ASSERT_OK(End(Snapshot()));
  EXPECT_FAILS(End(Snapshot()), kResourceExhausted);
  EXPECT_OK(End(Save("/root")));
}

TEST_F(ReadersTest, ASaveTakesValuesOnlyOfWholeBuffers) {
  Start(1);
  for (const auto& [tensor, cause] : {std::pair{0U, "not a buffer"}, std::pair{2U, "wrong size"},
                                      std::pair{3U, "not a buffer"}}) {
    v1::OpenRead open;
    open.mutable_save()->set_directory(absl::StrCat("/root/", tensor));
    open.mutable_save()->set_member_id(1);
    const PeerId peer = Read(open);
    v1::ReaderMessage message;
    (*message.mutable_states()->mutable_buffers())[tensor] = "odd";
    Say(peer, message);
    EXPECT_FAILS(End(peer), kInvalidArgument, cause);
    EXPECT_EQ(Job().snapshots(), 0U);
  }
}

TEST_F(ReadersTest, MembersShareASaveWithTheLowestOnesState) {
  Start(3);
  const PeerId second = Save("/root/a", 2, "second");
  const PeerId first = Save("/root/a", 1, "first");
  EXPECT_EQ(Job().snapshots(), 1U);
  Obey();
  Obey();
  EXPECT_EQ(Command().publish().ledger().user_state(), "first");
  EXPECT_FALSE(Last(first).has_saved());
  Obey();
  for (PeerId peer : {first, second, Save("/root/a", 3, "third")}) {
    EXPECT_EQ(Last(peer).saved().path(), "/root/a/global_step0");
  }
  EXPECT_EQ(Job().snapshots(), 0U);
  Save("/root/a", 1, "again");
  EXPECT_EQ(Job().snapshots(), 1U);
}

TEST_F(ReadersTest, OnlyTheLowestMemberSoFarIsAskedForItsStates) {
  Start(2);
  EXPECT_TRUE(Last(Save("/root", 1, "first")).wants_states());
  EXPECT_FALSE(Last(Save("/root", 2, "second")).wants_states());
}

TEST_F(ReadersTest, ANewcomerIsNoLateRankOfAnEarlierSave) {
  const PeerId trainer = Start(1)[0];
  Save("/root", 1);
  for (int phase = 0; phase < 3; ++phase) Obey();
  Leave(trainer);
  Attach(AttachOf(0, 1, "b"));
  EXPECT_FALSE(Last(Save("/root", 2)).has_saved());
  EXPECT_TRUE(Command().has_pin());
}

TEST_F(ReadersTest, ASaveThatALowerRankRepeatsLeavesLatestAlone) {
  Start(2);
  for (const uint64_t member : {2, 1}) {
    Save("/root", member, std::to_string(member));
    Obey();
    Obey();
    EXPECT_EQ(Command().publish().latest(), member == 2);
    Obey();
  }
}

TEST_F(ReadersTest, ProgressThatNoManifestCouldHoldIsRefused) {
  const std::vector<PeerId> trainers = Start(2);
  for (PeerId trainer : trainers) BeginLoad(trainer);
  for (PeerId trainer : trainers) {
    v1::TrainerMessage message;
    v1::Progress& progress =
        *message.mutable_end_write()->mutable_loaded()->mutable_ledger()->mutable_progress();
    trainer == trainers[0] ? progress.set_last_outcome(v1::OUTCOME_VOID)
                           : progress.set_skipped_steps(1);
    Say(trainer, message);
    EXPECT_FAILS(End(trainer), kInvalidArgument, "no job can have");
  }
}

TEST_F(ReadersTest, SavesArePublishedInTheOrderOfTheirSteps) {
  const PeerId trainer = Start(1)[0];
  Save("/root");
  const v1::SnapshotCommand older = Command();
  Step(trainer);
  Save("/root");
  Obey();
  EXPECT_TRUE(Command().has_pin());
  for (PeerId daemon : daemons_) Report(daemon, AnswerTo(older));
  for (const uint64_t step : {0, 1}) {
    Obey();
    EXPECT_EQ(Command().publish().ledger().progress().step(), step);
    EXPECT_EQ(Command().publish().ledger().update_counts(0), step);
    Obey();
  }
  EXPECT_EQ(Job().last_checkpoint(), "/root/global_step1");
}

TEST_F(ReadersTest, OneDaemonsFailureDiscardsTheOthersFiles) {
  Start(1);
  const PeerId reader = Save("/root");
  Obey();
  v1::SnapshotReport report = AnswerTo(Command());
  Report(daemons_[0], report);
  *report.mutable_error() = ToProto(absl::InternalError("a fault"));
  Report(daemons_[1], report);
  EXPECT_FAILS(FromProto(Last(reader).saved().error()), kInternal, "daemon unix:d2: a fault");
  EXPECT_TRUE(Command().release().discard());
}

TEST_F(ReadersTest, ASaveThatGetsNoFurtherEnds) {
  Start(1);
  Save("/root");
  Obey();
  Pass(absl::Minutes(10));
  EXPECT_TRUE(Mentions(Job().last_save_error(), "daemon unix:d1 got no further"));
}

TEST_F(ReadersTest, MoreNodesThanAJobMayHaveSavesTakeTurnsAtTheirDisks) {
  Start(1);
  std::vector<PeerId> nodes;
  for (uint64_t disk = 1; disk <= 2 * kMaxSaves; ++disk) {
    v1::OpenRead open;
    open.mutable_save()->set_directory("/root");
    open.mutable_save()->set_disk(disk);
    nodes.push_back(Read(open));
  }
  const auto is_pin = [](const v1::DaemonCommand& each) { return each.snapshot().has_pin(); };
  uint64_t next_id =
      std::ranges::find_if(peers_[daemons_[0]].commands, is_pin)->snapshot().snapshot();
  for (const PeerId node : nodes) {
    v1::SnapshotCommand pin;
    pin.set_snapshot(next_id++);
    pin.mutable_pin();
    for (const PeerId daemon : daemons_) Report(daemon, AnswerTo(pin));
    for (int commands = 0; commands < 2; ++commands) {
      ASSERT_TRUE(Last(node).has_command());
      v1::ReaderMessage answer;
      *answer.mutable_report() = AnswerTo(Last(node).command());
      Say(node, answer);
    }
    EXPECT_TRUE(Last(node).has_saved());
    EXPECT_FALSE(Last(node).saved().has_error());
  }
}

TEST_F(ReadersTest, PeriodicSavesDoNotQueueBehindOneThatHangs) {
  v1::Attach attach = AttachOf(0, 1);
  attach.mutable_periodic_save()->set_directory("/root");
  attach.mutable_periodic_save()->set_every_steps(1);
  const PeerId trainer = Attach(attach);
  Offer(trainer, {0, 1, 2});
  EndWrite(trainer);
  peers_[trainer].inbox.clear();
  Step(trainer);
  Obey();
  Step(trainer);
  ASSERT_EQ(Job().snapshots(), 2U);
  Pass(absl::Minutes(1));
  EXPECT_EQ(Job().saving(), "/root/global_step1");
  EXPECT_TRUE(Mentions(Job().last_save_error(), "global_step2: daemon unix:d1 got no further"));
}

// A periodic save has been written, of a step whose commit has announced a Restate.
class RestateTest : public ReadersTest {
 protected:
  RestateTest() {
    v1::Attach attach = AttachOf(0, 1);
    attach.mutable_periodic_save()->set_directory("/root");
    attach.mutable_periodic_save()->set_every_steps(1);
    trainer_ = Attach(attach);
    Offer(trainer_, {0, 1, 2});
    EndWrite(trainer_);
    v1::Commit commit = CommitOf();
    commit.set_client_state("committed");
    commit.set_restates(true);
    Seal(trainer_, commit);
    Measure(MeasurementOf(1, {0}), MeasurementOf(1, {1}));
    Obey();
    Obey();
  }

  void Restate(const std::string& state, bool is_last) {
    v1::TrainerMessage message;
    message.mutable_restate()->set_client_state(state);
    message.mutable_restate()->set_is_last(is_last);
    Say(trainer_, message);
  }

  // It is empty unless the last command publishes the save.
  std::string PublishedState() { return Command().publish().ledger().progress().client_state(); }

  PeerId trainer_ = 0;
};

TEST_F(RestateTest, ThePublicationWaitsForTheNewState) {
  Restate("early", /*is_last=*/false);
  Pass(kStepTimeout / 4);
  EXPECT_EQ(PublishedState(), "");
  Restate("restated", /*is_last=*/true);
  EXPECT_EQ(PublishedState(), "restated");
  EXPECT_EQ(Command().publish().ledger().progress().last_outcome(), v1::OUTCOME_APPLIED);
}

TEST_F(RestateTest, ItWaitsNoLongerThanHalfOfTheStepTimeout) {
  Restate("early", /*is_last=*/false);
  Pass(kStepTimeout / 2 + absl::Seconds(1));
  EXPECT_EQ(PublishedState(), "early");
}

TEST_F(RestateTest, ItDoesNotWaitForAMemberThatHasGone) {
  Leave(trainer_, /*pushed=*/false);
  EXPECT_EQ(PublishedState(), "committed");
}

TEST_F(RestateTest, ItWaitsOnlyAMomentOnceSomeoneWaitsForIt) {
  v1::OpenRead open;
  open.set_await_saves(true);
  Read(open);
  Pass(absl::Seconds(2));
  EXPECT_EQ(PublishedState(), "committed");
}

TEST_F(ReadersTest, AnAmendmentWaitsForASlowSaveButNotUntilItTimesOut) {
  const PeerId trainer = Start(1)[0];
  Save("/root");
  Obey();
  v1::SnapshotReport progress;
  progress.set_snapshot(Command().snapshot());
  v1::TrainerMessage message;
  v1::Amend& amend = *message.mutable_amend();
  *amend.mutable_spec() = Spec({{{8}, 2}, {{8}, 2}, {{2}, 0, kBuffer}, {{2}, 0, kBuffer}});
  for (const int source : {0, 1, 2, -1}) amend.add_sources(source);
  Say(trainer, message);
  for (absl::Duration waited; waited < kStepTimeout / 2; waited += kTick) {
    ASSERT_EQ(Job().snapshots(), 1U);
    progress.set_written_bytes(progress.written_bytes() + 1);
    Report(daemons_[0], progress);
    Pass(kTick);
  }
  EXPECT_TRUE(Mentions(Job().last_save_error(), "half of step_timeout_s"));
  EXPECT_TRUE(LastCommand().replace_shard().commit());
}

TEST_F(ReadersTest, BeyondTheRootsAClientWritesAndItsLossFailsTheSave) {
  Start(2);
  const PeerId writer = Save("/rooted", 1);
  const PeerId other = Save("/rooted", 2);
  Obey();
  EXPECT_TRUE(Last(writer).command().has_write_part());
  EXPECT_TRUE(Command().has_pin());
  Lose(writer);
  EXPECT_FAILS(FromProto(Last(other).saved().error()), kAborted, "writing it was lost");
}

TEST_F(ReadersTest, AnEphemeralJobOutlivesItsTrainerForASave) {
  v1::Attach attach = AttachOf(0, 1);
  attach.set_ephemeral(true);
  const PeerId trainer = Attach(attach);
  Offer(trainer, {0, 1, 2});
  EndWrite(trainer);
  const PeerId reader = Save("/root", 1);
  Obey();
  const v1::SnapshotCommand write = Command();
  Lose(reader);
  Lose(trainer);
  for (PeerId daemon : daemons_) Report(daemon, AnswerTo(write));
  EXPECT_TRUE(cluster_.IsNeeded());
  Obey();
  EXPECT_EQ(Jobs(), 0);
}

TEST_F(ReadersTest, AWritersErrorIsPlainAndShortInTheStatus) {
  Start(1);
  const auto fail_with = [&](const std::string& text) {
    const PeerId writer = Save("/elsewhere");
    Obey();
    v1::ReaderMessage message;
    *message.mutable_report()->mutable_error() = ToProto(absl::DataLossError(text));
    Say(writer, message);
    return Job().last_save_error();
  };
  EXPECT_TRUE(Mentions(fail_with("\x1b[2J"), R"(: \x1b[2J)"));
  EXPECT_TRUE(Mentions(fail_with(std::string(1 << 20, 'x')), "the limit is"));
}

TEST_F(ReadersTest, ALoadersPathIsPlainAndShortInTheStatus) {
  const PeerId trainer = Start(1)[0];
  const auto load = [&](const std::string& path) {
    BeginLoad(trainer);
    v1::TrainerMessage message;
    v1::Loaded& loaded = *message.mutable_end_write()->mutable_loaded();
    loaded.set_path(path);
    loaded.set_takes_progress(true);
    *loaded.mutable_tensors() = SetOf({0, 1, 2});
    loaded.mutable_ledger()->mutable_update_counts()->Resize(3, 0);
    Say(trainer, message);
  };
  load("/a\nb");
  load(std::string(1 << 20, 'x'));
  EXPECT_FAILS(End(trainer), kInvalidArgument, "the limit is");
  Lose(daemons_[0]);
  EXPECT_EQ(Job().last_checkpoint(), R"(/a\nb)");
}

TEST_F(ReadersTest, ALostLoadersWorkIsUndoneAndTheNextOneLoads) {
  const std::vector<PeerId> trainers = Start(2);
  for (PeerId trainer : trainers) BeginLoad(trainer);
  EXPECT_TRUE(Quiet(trainers[1]));
  Lose(trainers[0]);
  EXPECT_EQ(IdsOf(LastCommand().roster().revert()), (Ids{0, 1, 2}));
  EXPECT_TRUE(Next(trainers[1]).has_write_grant());
  v1::TrainerMessage message;
  v1::Loaded& loaded = *message.mutable_end_write()->mutable_loaded();
  loaded.set_path("/a");
  loaded.set_takes_progress(true);
  *loaded.mutable_tensors() = SetOf({0});
  loaded.mutable_ledger()->mutable_progress()->set_step(40);
  for (const uint64_t count : {30, 30, 30}) loaded.mutable_ledger()->add_update_counts(count);
  Say(trainers[1], message);
  EXPECT_EQ(IdsOf(Next(trainers[1]).written().tensors()), Ids{0});
  Step(trainers[1]);
  EXPECT_EQ(Job().step(), 41U);
  const auto& counts = LastCommand().update().update_counts();
  EXPECT_EQ(Ids(counts.begin(), counts.end()), (Ids{31, 1}));
}

}  // namespace
}  // namespace zerod::test
