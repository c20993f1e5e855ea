// The guards that no well-behaved client reaches.
#include <gtest/gtest.h>
#include <netdb.h>
#include <sys/socket.h>

#include <fstream>
#include <future>

#include "common/lane/lane.h"
#include "common/messages.h"
#include "common/os/peer_user.h"
#include "common/os/unix_socket.h"
#include "common/security/tokens.h"
#include "common/version.h"
#include "server/transport/listener.h"
#include "tests/cpp/end_to_end/local_cluster.h"
#include "tests/cpp/scratch_directory.h"
#include "zerod/v1/reader.pb.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::test {
namespace {

constexpr char kRootToken[] = "root-0123456789abcdef";
constexpr char kAnnsToken[] = "ann-0123456789abcdef";
constexpr char kBobsToken[] = "bob-0123456789abcdef";

class LockedLaneTest : public testing::TestWithParam<Transport> {
 protected:
  LockedLaneTest() : cluster_(1, Locked()) {
    TrainerOptions options = cluster_.Options(GetParam());
    options.credentials.token = kAnnsToken;
    trainer_ = Must(Trainer::Attach(options, {.tensors = {{.name = "w", .shape = {4}}}}));
    Must(rpc::CallUnary(cluster_.daemons[0]->address(), rpc::kGetStatus, v1::GetStatusRequest(),
                        status_, Deadline(kPatience), {.token = kRootToken}));
  }

  server::DaemonOptions Locked() const {
    const std::string path = scratch_ / "tokens";
    std::ofstream(path) << kRootToken << " root\n"
                        << kAnnsToken << " ann\n"
                        << kBobsToken << " bob\n";
    std::filesystem::permissions(
        path, std::filesystem::perms::owner_read | std::filesystem::perms::owner_write);
    return {.memory_bytes = uint64_t{256} << 20, .credentials = {.token_file = path}};
  }

  // As one who has learnt the ids, and so needs no coordinator.
  absl::Status OpenLane(const std::string& token, bool replays = false, bool from_daemon = false) {
    const std::string& daemon_id = status_.daemons(0).id();
    v1::Request open;
    open.mutable_stamp()->set_job_id(status_.jobs(0).id());
    open.mutable_open()->set_daemon_id(daemon_id);
    open.set_from_daemon(from_daemon);
    std::unique_ptr<Lane>& lane = last_lane_;
    if (GetParam() == Transport::kShm) {
      const Address socket{Address::Kind::kUnixAbstract, "zerod-shm-" + daemon_id};
      lane = MakeShmLane(Must(ConnectUnix(socket, SOCK_SEQPACKET)), LaneEnd::kTrainer);
      if (!token.empty()) open.mutable_open()->set_nonce("nonce");
    } else {
      lane = MakeGrpcLane(Must(rpc::Dial(cluster_.daemons[0]->address(), rpc::kTransfer, {token})),
                          LaneEnd::kTrainer);
    }
    ZEROD_RETURN_IF_ERROR(lane->Send(open, {}));
    v1::Reply reply;
    Deadline deadline(kPatience);
    ZEROD_RETURN_IF_ERROR(lane->Receive(reply, {}, deadline).status());
    if (!reply.challenge().empty()) {
      const auto challenge =
          Challenge::OfShmLane(daemon_id, open.stamp().job_id(), reply.challenge(), "nonce");
      if (!replays) last_proof_ = challenge.TrainersProof(token);
      open.mutable_open()->set_proof(last_proof_);
      ZEROD_RETURN_IF_ERROR(lane->Send(open, {}));
      ZEROD_RETURN_IF_ERROR(lane->Receive(reply, {}, deadline).status());
    }
    return FromProto(reply.error());
  }

  ScratchDirectory scratch_;
  LocalCluster cluster_;
  std::unique_ptr<Trainer> trainer_;
  v1::ClusterStatus status_;
  std::string last_proof_;
  std::unique_ptr<Lane> last_lane_;
};

TEST_P(LockedLaneTest, OnlyTheOwnerAndAdminsOpenOne) {
  EXPECT_TRUE(OpenLane(kAnnsToken).ok());
  EXPECT_TRUE(OpenLane(kRootToken).ok());
  EXPECT_FAILS(OpenLane(kBobsToken), kPermissionDenied, "another token");
  EXPECT_FAILS(OpenLane("eve-0123456789abcdef"), kUnauthenticated, "does not know");
  EXPECT_FAILS(OpenLane(""), kUnauthenticated, "needs a token");
  if (GetParam() == Transport::kShm) {
    EXPECT_OK(OpenLane(kAnnsToken));
    EXPECT_FAILS(OpenLane(kAnnsToken, /*replays=*/true), kUnauthenticated, "does not know");
  }
}

TEST_P(LockedLaneTest, OnlyAdminsOpenOneAsADaemon) {
  EXPECT_OK(OpenLane(kRootToken, /*replays=*/false, /*from_daemon=*/true));
  EXPECT_FAILS(OpenLane(kAnnsToken, /*replays=*/false, /*from_daemon=*/true), kPermissionDenied,
               "a daemon's lane");
}

TEST_P(LockedLaneTest, ADaemonsLaneEndsWhenItsTokenIsNoLongerAnAdmins) {
  const auto reload_with_bob_as = [&](const char* holder) {
    std::ofstream(scratch_ / "tokens") << kRootToken << " root\n"
                                       << kAnnsToken << " ann\n"
                                       << kBobsToken << " " << holder << "\n";
    cluster_.daemons[0]->Reload();
  };
  reload_with_bob_as("bob admin");
  ASSERT_TRUE(OpenLane(kBobsToken, /*replays=*/false, /*from_daemon=*/true).ok());
  ASSERT_TRUE(last_lane_->SetUpBuffers(kFrameBytes, kPatience).ok());
  const auto ask = [&]() -> absl::Status {
    v1::Request request;
    request.set_from_daemon(true);
    v1::Reply reply;
    Deadline deadline(kPatience);
    ZEROD_RETURN_IF_ERROR(last_lane_->Send(request, {}));
    return last_lane_->Receive(reply, {}, deadline).status();
  };
  reload_with_bob_as("bob admin");
  EXPECT_OK(ask());
  reload_with_bob_as("bob");
  EXPECT_FAILS(ask(), kUnavailable);
}

TEST_P(LockedLaneTest, EveryCallNeedsAToken) {
  for (const char* method : {rpc::kLocate, rpc::kGetStatus, rpc::kDeleteJob, rpc::kDrain,
                             rpc::kTrain, rpc::kJoin, rpc::kRead, rpc::kTransfer}) {
    v1::LocateReply reply;
    EXPECT_FAILS(rpc::CallUnary(cluster_.daemons[0]->address(), method, v1::LocateRequest(), reply,
                                Deadline(kPatience)),
                 kUnauthenticated);
  }
}

INSTANTIATE_TEST_SUITE_P(All, LockedLaneTest, testing::Values(Transport::kShm, Transport::kGrpc));

TEST(PeerUserTest, BothTablesNameTheOwnerOfAnOpenSocketAndNobodyOnceItIsClosed) {
  // gRPC reaches an IPv4 address from an IPv6 socket.
  for (const char* host : {"127.0.0.1", "::ffff:127.0.0.1"}) {
    std::promise<Descriptor> connection;
    const auto listener = Must(server::Listener::Bind({Address::Kind::kTcp, "127.0.0.1"}));
    listener->Start({[&](Descriptor socket) { connection.set_value(std::move(socket)); }});
    const Address& address = listener->address();
    const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    ASSERT_EQ(getaddrinfo(host, std::to_string(address.port).c_str(), &hints, &found), 0);
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> target(found, freeaddrinfo);
    std::optional<Descriptor> client(socket(target->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const uid_t owner = geteuid() == 0 ? 60001 : geteuid();
    ASSERT_EQ(fchown(client->get(), owner, -1), 0);
    ASSERT_EQ(connect(client->get(), target->ai_addr, target->ai_addrlen), 0);
    const Descriptor accepted = connection.get_future().get();

    EXPECT_EQ(Must(PeerUser(accepted.get())), owner);
    EXPECT_EQ(Must(TcpPeerUserFromProc(accepted.get())), owner);
    client.reset();
    EXPECT_FAILS(PeerUser(accepted.get()), kUnavailable);
    EXPECT_FAILS(TcpPeerUserFromProc(accepted.get()), kUnavailable);
  }
}

TEST(CheckpointRootTest, NoPathFromAClientClimbsOut) {
  const ScratchDirectory scratch;
  const LocalCluster cluster(
      1, {.memory_bytes = uint64_t{256} << 20, .checkpoint_roots = {scratch / "root"}});
  for (const auto& [directory, tag] : {std::pair{"root/..", "t"}, std::pair{"root/a/../../b", "t"},
                                       std::pair{"root", ".."}, std::pair{"root", "../t"}}) {
    v1::ReaderMessage message;
    v1::OpenRead& open = *message.mutable_open();
    open.set_protocol_version(kProtocolVersion);
    open.set_job("job");
    open.set_timeout_s(1);
    open.mutable_save()->set_directory(scratch / directory);
    open.mutable_save()->set_tag(tag);
    v1::ReaderEvent event;
    EXPECT_FAILS(rpc::CallUnary(cluster.daemons[0]->address(), rpc::kRead, message, event,
                                Deadline(kPatience)),
                 kInvalidArgument, "..");
  }
}

TEST(VersionTest, AMismatchSaysWhichSideToUpgrade) {
  EXPECT_FAILS(CheckProtocol("the client", kProtocolVersion + 1, "9.0.0", "the daemons"),
               kFailedPrecondition, "; upgrade the daemons");
  EXPECT_FAILS(CheckProtocol("the client", 0, "\x1b[2J", "the daemons"), kFailedPrecondition,
               "(an unknown release), and the daemons 1 (zerod " + std::string(Version()) +
                   "); upgrade the client");
}

}  // namespace
}  // namespace zerod::test
