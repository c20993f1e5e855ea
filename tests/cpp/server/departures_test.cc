// A daemon's orderly stop, the steps that it waits for, and the trainers that resume afterwards.
#include "tests/cpp/server/cluster_fixture.h"

namespace zerod::test {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(20);

class DeparturesTest : public ClusterFixture {
 protected:
  void Hold(PeerId trainer) {
    v1::TrainerMessage message;
    message.mutable_hold();
    Say(trainer, message);
    EXPECT_EQ(Next(trainer).held().trainers(), 2U);
  }

  void Stop() {
    v1::DaemonMessage message;
    message.set_stopping(true);
    message.set_patience_s(absl::ToDoubleSeconds(kPatience));
    Say(daemons_[1], message);
  }

  void ExpectSentAway() {
    for (const PeerId trainer : trainers_) {
      EXPECT_FAILS(End(trainer), kUnavailable, "is stopping");
      EXPECT_TRUE(peers_[trainer].heartbeat_reply.is_sent_away());
    }
    EXPECT_TRUE(peers_[daemons_[1]].end.has_value());
  }

  const std::vector<PeerId> trainers_ = Start(2);
};

TEST_F(DeparturesTest, WithoutAHoldItStopsAtOnce) {
  Stop();
  ExpectSentAway();
}

TEST_F(DeparturesTest, OneHoldLetsAllFinishTheStepAndNoOther) {
  Hold(trainers_[0]);
  Stop();
  Pass(kPatience - kTick);
  EXPECT_FALSE(peers_[daemons_[1]].end.has_value());
  Hold(trainers_[1]);
  for (const PeerId trainer : trainers_) Seal(trainer);
  Measure();
  EXPECT_EQ(Next(trainers_[1]).decision().outcome(), v1::OUTCOME_APPLIED);
  ExpectSentAway();
}

TEST_F(DeparturesTest, TheWaitEndsWithTheDaemonsPatience) {
  Hold(trainers_[0]);
  Stop();
  Pass(kPatience);
  ExpectSentAway();
  EXPECT_TRUE(Quiet(trainers_[0]));
}

TEST_F(DeparturesTest, ASilentTrainersHoldLapses) {
  Hold(trainers_[0]);
  Stop();
  peers_[trainers_[0]].frozen = true;
  Pass(kLease);
  ExpectSentAway();
}

using ParkingTest = ClusterFixture;

// A coordinator whose etcd has lost writes may park the shards under a stamp that its predecessor
// has used for a move.
TEST_F(ParkingTest, AShardMayFirstAnswerAnEarlierCommand) {
  const PeerId restarting = Open();
  v1::DaemonMessage message = HelloOf(restarting);
  message.mutable_hello()->set_has_state_directory(true);
  Say(restarting, message);
  Lose(daemons_[1]);
  Start(1);
  message.set_stopping(true);
  Say(restarting, message);
  ASSERT_TRUE(LastCommand().has_park());

  *message.mutable_stamp() = LastCommand().stamp();
  message.mutable_shard_created();
  Say(daemons_[0], message);
  EXPECT_OK(End(daemons_[0]));
  EXPECT_EQ(Job().phase(), "suspended");
}

}  // namespace
}  // namespace zerod::test
