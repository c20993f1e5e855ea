// Real daemons under misuse, interruptions, lost peers and malformed packets.
#include <sys/socket.h>

#include <atomic>

#include "common/lane/lane.h"
#include "common/messages.h"
#include "common/os/unix_socket.h"
#include "common/rpc/locate.h"
#include "tests/cpp/end_to_end/local_cluster.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::test {
namespace {

JobSpec Pair() { return SgdJob({{"a", {2}}, {"b", {2}}}); }

// Takes a step in a job that has taken none.
void ExpectToTrain(const Client& client) {
  client.Push({{1, 2}, {3, 4}});
  EXPECT_EQ(client.Finish().step, 1U);
  EXPECT_EQ(client.Fetch(), (Tensors{{1, 2}, {3, 4}}));
}

class FaultTest : public testing::TestWithParam<Transport> {
 protected:
  TrainerOptions Options(uint32_t rank = 0, uint32_t trainers = 1) {
    TrainerOptions options = cluster_.Options(GetParam(), rank, trainers);
    if (rank == 0) options.interrupted = [this] { return interrupt_.load(); };
    return options;
  }

  // For one thread to use in turns.
  std::pair<Client, Client> Two() {
    auto second = std::async(std::launch::async, [&] { return Client(Options(1, 2), Pair()); });
    Client first(Options(0, 2), Pair());
    return {std::move(first), second.get()};
  }

  std::atomic<bool> interrupt_ = false;
  LocalCluster cluster_{2};
};

TEST_P(FaultTest, MisuseChangesNothing) {
  const Client client(Options(), Pair());
  Floats two{9, 9};
  EXPECT_FAILS(client->Push({{Source(0, two), Source(2, two)}}), kOutOfRange);
  EXPECT_FAILS(client->Push({{Source(0, two, Box{{1}, {2}})}}), kOutOfRange, "[1:3]");
  EXPECT_FAILS(client->Push({{Source(0, two, Box{{1}, {1}})}}), kInvalidArgument, "8 bytes");
  EXPECT_FAILS(client->Push({{Source(0, two)}}, {.weight = 0}), kInvalidArgument);
  EXPECT_FAILS(client->Fetch({{Target(0, two)}}, "exp_avg"), kInvalidArgument);
  EXPECT_FAILS(client->Put(Source(0, two)), kFailedPrecondition);
  EXPECT_FAILS(client->Write({{2U}}, nullptr), kOutOfRange);
  EXPECT_FAILS(client->Seal(-1, Ascend()), kInvalidArgument);
  EXPECT_FAILS(client->Seal(1, Commit{{Adam{}}}), kInvalidArgument);
  EXPECT_FAILS(client->AwaitNorm(), kFailedPrecondition);
  EXPECT_FAILS(client->AwaitDecision(), kFailedPrecondition);
  ExpectToTrain(client);
}

TEST_P(FaultTest, CallsBeforeTheFirstWriteChangeNothing) {
  const std::unique_ptr<Trainer> trainer = Must(Trainer::Attach(Options(), Pair()));
  Floats two{1, 2};
  const auto put = [&](uint32_t id) { return trainer->Put(Source(id, two)); };
  EXPECT_FAILS(trainer->Push({{Source(0, two)}}), kFailedPrecondition, "Write");
  EXPECT_FAILS(trainer->Fetch({{Target(0, two)}}), kFailedPrecondition, "Write");
  EXPECT_FAILS(trainer->Seal(1, Ascend()), kFailedPrecondition, "Write");
  EXPECT_FAILS(trainer->Write({{0U, 0U}}, put), kInvalidArgument, "every tensor");
  ASSERT_OK(trainer->Write({{0U, 1U}}, put));
  Floats fetched(2);
  ASSERT_OK(trainer->Fetch({{Target(1, fetched)}}));
  EXPECT_EQ(fetched, two);
}

TEST_P(FaultTest, AnInterruptedWaitCanBeRepeated) {
  const auto [first, second] = Two();
  first.Push({{2, 2}});
  ASSERT_OK(first->Seal(1, std::nullopt));
  interrupt_ = true;
  EXPECT_FAILS(first->AwaitNorm(), kCancelled);
  interrupt_ = false;
  ASSERT_OK(second->Seal(1, std::nullopt));
  ASSERT_OK(first->AwaitNorm());
  ASSERT_OK(first->SendCommit(Ascend()));
  interrupt_ = true;
  EXPECT_FAILS(first->AwaitDecision(), kCancelled);
  interrupt_ = false;
  ASSERT_OK(second->AwaitNorm());
  ASSERT_OK(second->SendCommit(Ascend()));
  EXPECT_EQ(Must(first->AwaitDecision()).outcome, Outcome::kApplied);
  EXPECT_EQ(first.Fetch(), (Tensors{{1, 1}, {0, 0}}));
}

TEST_P(FaultTest, AnInterruptedWriteCanBeRepeated) {
  const auto [first, second] = Two();
  interrupt_ = true;
  EXPECT_FAILS(first->Write({{0U, 1U}}, nullptr), kCancelled);
  interrupt_ = false;
  EXPECT_FAILS(first->Seal(1, Ascend()), kFailedPrecondition, "Write is repeated");
  ASSERT_OK(second->Seal(1, Ascend()));
  bool cancel = true;
  const auto produce = [&, &first = first](uint32_t id) {
    if (id == 1 && std::exchange(cancel, false)) return absl::CancelledError("");
    return first->Put(Source(id, {7, 8}));
  };
  EXPECT_FAILS(first->Write({}, produce), kCancelled);
  EXPECT_EQ(Must(first->Write({}, produce)), (std::vector<uint32_t>{0, 1}));
  EXPECT_EQ(first.Fetch(), (Tensors{{7, 8}, {7, 8}}));
}

// Writes the job's first tensor, and fails before the second.
void FailHalfWay(const Client& client, const Floats& values) {
  const auto produce = [&](uint32_t id) {
    if (id == 0) return client->Put(Source(id, values));
    Must(client->Flush());
    return absl::InternalError("cannot read the file");
  };
  EXPECT_FAILS(client->Write({{0U, 1U}}, produce), kInternal);
}

TEST_P(FaultTest, ALostWriterLeavesTheOldValues) {
  TrainerOptions options = Options();
  options.ephemeral = false;
  // More frames than a lane holds, so that some have surely been applied.
  const JobSpec spec = SgdJob({{"a", {4 << 20}}, {"b", {2}}});
  const Tensors before{Floats(4 << 20, 1), {2, 3}};
  {
    const Client writer(options, spec);
    writer.Push(before);
    writer.Finish();
    FailHalfWay(writer, Floats(4 << 20, 9));
  }
  ASSERT_TRUE(Eventually([&] { return cluster_.Status().jobs(0).trainers().empty(); }));
  EXPECT_TRUE(Client(options, spec).Fetch() == before);
}

TEST_P(FaultTest, ALostWriterEndsAJobThatHadNoRoomForTheOldValues) {
  LocalCluster tight(1, Must(Address::Parse("127.0.0.1:0")), uint64_t{97} << 20);
  TrainerOptions options = tight.Options(GetParam(), 0, 1);
  options.ephemeral = false;
  const JobSpec spec = SgdJob({{"a", {8 << 20}}, {"b", {2}}});
  FailHalfWay(Client(options, spec, Filled(spec, 1)), Floats(8 << 20, 9));  // zeros need no room
  EXPECT_TRUE(Eventually([&] { return tight.Status().jobs().empty(); }));
}

TEST_P(FaultTest, AVoidAttemptLeavesNoGradientBehind) {
  const auto [first, second] = Two();
  first.Push({{50, 50}});
  first->Abandon("a bad batch");
  ASSERT_OK(first->Seal(1, std::nullopt));
  EXPECT_TRUE(Mentions(second.Finish().reason, "a bad batch"));
  EXPECT_EQ(Must(first->AwaitNorm()), std::nullopt);
  EXPECT_EQ(Must(first->AwaitDecision()).outcome, Outcome::kVoid);

  second.Push({{}, {60, 60}});
  ASSERT_OK(second->Flush());
  ASSERT_OK(second->Leave());
  EXPECT_TRUE(Mentions(first.Finish().reason, "left in the middle"));
  ExpectToTrain(first);
}

TEST_P(FaultTest, AnUploaderThatFailsIsReplaced) {
  OnTwoThreads([&](uint32_t rank) {
    if (rank == 1) return ExpectToTrain(Client(Options(1, 2), Pair()));
    const std::unique_ptr<Trainer> trainer = Must(Trainer::Attach(Options(0, 2), Pair()));
    const auto produce = [&](uint32_t id) {
      if (id == 1) return absl::InternalError("cannot read the file");
      Must(trainer->Put(Source(id, {9, 9})));
      return trainer->Flush();
    };
    EXPECT_FAILS(trainer->Write({{0U, 1U}}, produce), kInternal);
  });
}

TEST_P(FaultTest, ShuttingDownADaemonEndsAWaitAndFreesTheRest) {
  const auto [first, second] = Two();
  const std::string lost = cluster_.daemons[1]->address().ToString();
  ASSERT_OK(first->Seal(1, Ascend()));
  cluster_.daemons.pop_back();
  EXPECT_FAILS(first->AwaitDecision(), kUnavailable, lost + " was lost");
  Floats two(2);
  EXPECT_FAILS(second->Fetch({{Target(0, two), Target(1, two)}}), kUnavailable);
  EXPECT_TRUE(Eventually([&] { return cluster_.UsedBytes() == 0; }));
  ExpectToTrain(Client(Options(), Pair()));
}

TEST_P(FaultTest, ShuttingDownTheCoordinatorFailsEveryLaterCall) {
  const Client client(Options(), Pair());
  cluster_.daemons[0].reset();
  Floats two(2);
  EXPECT_FAILS(client->Fetch({{Target(0, two), Target(1, two)}}), kUnavailable);
  EXPECT_FAILS(client->Seal(1, Ascend()), kUnavailable);
  EXPECT_FAILS(client->Leave(), kUnavailable);
}

TEST_P(FaultTest, DeletingAJobFreesItThoughItsTrainerKeepsItsLanes) {
  const Client client(Options(), Pair());
  ASSERT_TRUE(Eventually([&] { return cluster_.UsedBytes() > 0; }));
  ASSERT_OK(cluster_.Delete("job"));
  EXPECT_TRUE(Eventually([&] { return cluster_.UsedBytes() == 0; }));
  ASSERT_OK(client->Seal(1, Ascend()));
  EXPECT_FAILS(client->AwaitDecision(), kAborted, "was deleted");
  EXPECT_FAILS(cluster_.Delete("job"), kNotFound);
}

INSTANTIATE_TEST_SUITE_P(All, FaultTest, testing::Values(Transport::kShm, Transport::kGrpc));

TEST(StartTest, ATrainerMayComeWhileItsDaemonIsStarting) {
  const Address address = FreshSocket();
  // A trainer's own retries are too far apart to land in the middle of the start.
  auto attached = std::async(std::launch::async, [&] {
    const absl::Time give_up = absl::Now() + kPatience;
    while (!rpc::LocateCoordinator(address.ToString(), absl::ZeroDuration()).ok()) {
      if (absl::Now() > give_up) break;
    }
    v1::ClusterStatus status;
    Must(rpc::CallUnary(address, rpc::kGetStatus, v1::GetStatusRequest(), status,
                        Deadline(kPatience)));
    EXPECT_EQ(status.daemons_size(), 1);
    ExpectToTrain(Client({.address = address.ToString(), .job = "job"}, Pair()));
  });
  const LocalCluster cluster(1, address);
  attached.get();
}

TEST(StartTest, AnAddressInUseIsRefused) {
  const LocalCluster cluster(2);
  for (const auto& daemon : cluster.daemons) {
    EXPECT_FAILS(server::Daemon::Start({.listen = daemon->address()}), kUnavailable, "in use");
  }
  ExpectToTrain(Client(cluster.Options(Transport::kAuto), Pair()));
}

TEST(StartTest, AnAttachCanBeRefusedOrInterrupted) {
  const LocalCluster cluster(1);
  TrainerOptions options = cluster.Options(Transport::kAuto, 0, 2);
  EXPECT_FAILS(Trainer::Attach(options, SgdJob({{"w", {1 << 30}}})), kResourceExhausted, "8.0 GiB");
  options.interrupted = [&] { return cluster.Status().jobs_size() == 1; };
  EXPECT_FAILS(Trainer::Attach(options, Pair()), kCancelled);
  EXPECT_TRUE(Eventually([&] { return cluster.Status().jobs_size() == 0; }));
}

// Speaks to the daemon's shm socket by hand, about one job, while another is being trained.
class PacketTest : public testing::Test {
 protected:
  PacketTest() {
    TrainerOptions options = cluster_.Options(Transport::kShm);
    options.job = "a target";
    target_.emplace(options, Pair());
    const v1::ClusterStatus status = cluster_.Status();
    open_.mutable_open()->set_daemon_id(status.daemons(0).id());
    open_.mutable_stamp()->set_job_id(status.jobs(0).id());
    open_.mutable_stamp()->set_term(status.jobs(0).term());
    open_.mutable_stamp()->set_attempt(status.jobs(0).attempt());
    open_.set_member_id(1);
  }

  void TearDown() override {
    ExpectToTrain(bystander_);
    ExpectToTrain(*target_);
  }

  // Raw packets go to `socket_`, and replies come from `lane_`.
  void Connect() {
    const std::string name = "unix-abstract:zerod-shm-" + open_.open().daemon_id();
    socket_ = Must(ConnectUnix(Must(Address::Parse(name)), SOCK_SEQPACKET));
    lane_ = MakeShmLane(Descriptor(dup(socket_.get())), LaneEnd::kTrainer);
  }

  void Open() {
    Connect();
    Must(Ask(Packet(0, open_)));
    Must(lane_->SetUpBuffers(kFrameBytes, kPatience));
  }

  static std::string Packet(uint32_t payload_bytes, const v1::Request& request) {
    return std::string(reinterpret_cast<const char*>(&payload_bytes), sizeof(payload_bytes)) +
           request.SerializeAsString();
  }

  absl::Status Reply() {
    v1::Reply reply;
    Deadline deadline(kPatience);
    ZEROD_RETURN_IF_ERROR(lane_->Receive(reply, lane_->Buffer(0), deadline).status());
    return FromProto(reply.error());
  }

  absl::Status Ask(const std::string& packet) {
    ZEROD_RETURN_IF_ERROR(SendPacket(socket_, packet));
    return Reply();
  }

  const LocalCluster cluster_{1};
  const Client bystander_{cluster_.Options(Transport::kShm), Pair()};
  std::optional<Client> target_;
  v1::Request open_;
  Descriptor socket_;
  std::unique_ptr<Lane> lane_;
};

TEST_F(PacketTest, OneThatCannotBeParsedEndsItsLane) {
  for (const std::string& packet :
       {std::string("x"), std::string(40, '\xff'), std::string(2 * kFrameHeaderBytes, '\0'),
        Packet(kFrameBytes + 1, open_), Packet(~0U, open_)}) {
    for (const bool opened : {false, true}) {
      opened ? Open() : Connect();
      EXPECT_FAILS(Ask(packet), kInvalidArgument);
      EXPECT_FAILS(Reply(), kUnavailable, "closed");
    }
  }
}

TEST_F(PacketTest, ALaneOpensOnlyForAJobOfThisDaemon) {
  std::vector<v1::Request> requests(3, open_);
  requests[0].mutable_fetch();
  requests[1].mutable_open()->set_daemon_id("another");
  requests[2].mutable_stamp()->set_job_id("another");
  const auto open = [&](const v1::Request& request) {
    Connect();
    return Ask(Packet(0, request));
  };
  EXPECT_FAILS(open(requests[0]), kInvalidArgument, "must be Open");
  EXPECT_FAILS(open(requests[1]), kNotFound, "another daemon");
  EXPECT_FAILS(open(requests[2]), kNotFound, "no shard");
}

TEST_F(PacketTest, ARefusedRequestLeavesItsLaneOpen) {
  Open();
  EXPECT_FAILS(Ask(Packet(0, open_)), kInvalidArgument, "second Open");
  v1::Request request = open_;
  request.mutable_write();
  request.add_pieces()->set_dtype(v1::DTYPE_FLOAT32);
  EXPECT_FAILS(Ask(Packet(kFrameBytes, request)), kInvalidArgument, "payload");
  EXPECT_FAILS(Ask(Packet(8, request)), kFailedPrecondition, "grant");
  request.mutable_fetch();
  EXPECT_OK(Ask(Packet(0, request)));
  request.mutable_stamp()->set_job_id(cluster_.Status().jobs(1).id());
  EXPECT_FAILS(Ask(Packet(0, request)), kAborted);
}

TEST_F(PacketTest, APeerThatReadsNoRepliesIsCutOff) {
  Open();
  const std::string packet = Packet(0, open_);
  absl::Status status;
  for (const absl::Time give_up = absl::Now() + kPatience; absl::Now() < give_up;) {
    status = SendPacket(socket_, packet);
    if (Mentions(std::string(status.message()), "closed")) break;
  }
  EXPECT_FAILS(status, kUnavailable, "closed");
}

}  // namespace
}  // namespace zerod::test
