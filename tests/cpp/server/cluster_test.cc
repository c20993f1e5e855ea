// A cluster's daemons and jobs, as they come and go.
#include "tests/cpp/server/cluster_fixture.h"

namespace zerod::test {
namespace {

using ClusterTest = ClusterFixture;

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

TEST_F(ClusterTest, TheGpuMemoryThatAMoveWillNeedIsClaimedMeanwhile) {
  const auto join_with_gpu = [&] {
    const PeerId peer = Open();
    peers_[peer].is_daemon = true;
    v1::DaemonMessage hello = HelloOf(peer);
    v1::Gpu& gpu = *hello.mutable_hello()->mutable_endpoint()->add_gpus();
    gpu.set_uuid(absl::StrCat("GPU-", peer));
    gpu.set_model("model");
    gpu.set_budget_bytes(uint64_t{1} << 30);
    Say(peer, hello);
    return peer;
  };
  for (const PeerId daemon : daemons_) Lose(daemon);
  daemons_ = {join_with_gpu()};
  v1::Attach attach = AttachOf(0, 1);
  attach.set_tier(v1::TIER_GPU);
  const PeerId trainer = Attach(attach);
  Offer(trainer, {0, 1, 2});
  EndWrite(trainer);
  const PeerId joiner = join_with_gpu();
  EXPECT_EQ(cluster_.Describe().daemons(1).gpus(0).used_bytes(), 0U);
  Seal(trainer);
  peers_[joiner].frozen = true;
  Say(daemons_[0], AnswerToMeasure(MeasurementOf(1, {0})));
  ASSERT_EQ(Job().phase(), "moving");
  EXPECT_EQ(Job().shards_size(), 1);
  EXPECT_GT(cluster_.Describe().daemons(1).gpus(0).used_bytes(), 0U);
}

TEST_F(ClusterTest, AJobOverShmSpreadsOnlyOnItsHost) {
  v1::Attach attach = AttachOf(0, 1);
  *attach.mutable_spec() = Spec({{{80}, 2}, {{8}, 2}, {{2}, 0, kBuffer}});
  attach.mutable_forced_transport()->mutable_shm()->set_host("host");
  attach.mutable_forced_transport()->mutable_shm()->set_boot_id("boot");
  const PeerId trainer = Attach(attach);
  Offer(trainer, {0, 1, 2});
  EndWrite(trainer);
  const auto join = [&](const std::string& host, const std::string& boot_id) {
    const PeerId peer = Open();
    v1::DaemonMessage hello = HelloOf(peer);
    hello.mutable_hello()->set_host(host);
    hello.mutable_hello()->set_boot_id(boot_id);
    Say(peer, hello);
    return peer;
  };
  const PeerId far = join("another", "its own");
  const std::array near{join("a container", "boot"), join("host", "next"), join("unknown", "")};
  Seal(trainer);
  Measure();
  for (const PeerId peer : near) EXPECT_TRUE(peers_[peer].commands.at(1).has_create_shard());
  EXPECT_EQ(peers_[far].commands.size(), 1U);  // its welcome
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

}  // namespace
}  // namespace zerod::test
