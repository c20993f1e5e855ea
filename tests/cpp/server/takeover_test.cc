// A coordinator takes over the job of an earlier one.
#include "server/metadata/records.h"
#include "tests/cpp/server/cluster_fixture.h"

namespace zerod::test {
namespace {

class TakeoverTest : public ClusterFixture {
 protected:
  // Starts a coordinator that has won an election, and whose etcd has seen no earlier writes.
  void Elect() {
    ++election_;
    Restart({.election = election_, .history = server::StoreHistory{absl::StrCat(election_)}});
    cluster_.SetRegistered({"id1", "id2"});
  }

  // Daemon 1 or 2 joins, with the shards and records that `brought` lists.
  PeerId Rejoin(PeerId number, const v1::Hello& brought = {}) {
    v1::DaemonMessage message = HelloOf(number);
    message.mutable_hello()->MergeFrom(brought);
    message.mutable_hello()->set_election(election_);
    const PeerId peer = daemons_.emplace_back(Open());
    peers_[peer].is_daemon = true;
    Say(peer, message);
    return peer;
  }

  // Returns the id of the snapshot that the shards pin for a new reader.
  uint64_t Pin() {
    v1::ReaderMessage message;
    v1::OpenRead& open = *message.mutable_open();
    open.set_protocol_version(kProtocolVersion);
    open.set_job("job");
    open.set_timeout_s(20);
    open.set_read_masters(false);
    Say(Open(), message);
    EXPECT_TRUE(LastCommand().snapshot().has_pin());
    return LastCommand().snapshot().snapshot();
  }

  uint64_t election_ = 0;
};

// A reader's fetch may arrive late, and names nothing but the job and the snapshot.
TEST_F(TakeoverTest, SnapshotIdsKeepRisingAfterOrderlyRestarts) {
  Start(1);
  uint64_t last_id = Pin();
  for (int restart = 0; restart < 2; ++restart) {
    v1::DaemonMessage stopping;
    stopping.set_stopping(true);
    Say(daemons_[1], stopping);
    Restart();
    ASSERT_FALSE(whole_record_.parked().is_journaled() || whole_record_.parked().is_live());
    v1::Hello parked;
    *parked.add_parked() = whole_record_.parked().stamp();
    ASSERT_OK(cluster_.Restore(whole_record_));
    Rejoin(1, parked);
    Rejoin(2, parked);
    const uint64_t id = Pin();
    EXPECT_GT(id, last_id);
    last_id = id;
  }
}

// The job leaves daemon 2, which then builds a shard for a move back. It has no record yet when
// etcd is restored to a time before both moves.
TEST_F(TakeoverTest, ANewShardWithoutARecordWaitsForADaemonThatHasTheNewerRecord) {
  Elect();
  Rejoin(1);
  Rejoin(2);
  Leave(Start(1)[0]);
  const v1::StoredJob restored = whole_record_;
  v1::DrainRequest drain;
  drain.set_daemon("id2");
  ASSERT_OK(cluster_.Drain(drain).status());
  Pass(kTick);
  const v1::StoredJob newer = whole_record_;
  ASSERT_EQ(restored.parked().shards_size(), 2);
  ASSERT_EQ(newer.parked().shards_size(), 1);

  Elect();
  ASSERT_OK(cluster_.Restore(restored));
  v1::Hello brought;
  *brought.add_live() = newer.parked().stamp();
  brought.mutable_live(0)->set_attempt(newer.parked().stamp().attempt() + 10);
  brought.set_is_draining(true);
  Rejoin(2, brought);
  ASSERT_EQ(Jobs(), 1);
  EXPECT_EQ(Job().phase(), "suspended");

  brought.Clear();
  *brought.add_live() = newer.parked().stamp();
  *brought.add_records() = server::Summarize(newer);
  brought.set_record(newer.SerializeAsString());
  const PeerId holder = Rejoin(1, brought);
  v1::DaemonMessage parked;
  *parked.mutable_stamp() = peers_[holder].commands.back().stamp();
  parked.set_parked(true);
  Say(holder, parked);
  EXPECT_EQ(Job().phase(), "idle");
  EXPECT_EQ(Job().shards_size(), 1);
}

}  // namespace
}  // namespace zerod::test
