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

}  // namespace
}  // namespace zerod::test
