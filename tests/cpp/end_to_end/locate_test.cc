// Finding the coordinator while one daemon is silent and another is in the middle of an election.
#include "common/rpc/locate.h"

#include <sys/socket.h>

#include <atomic>
#include <limits>

#include "common/os/unix_socket.h"
#include "common/protocol.h"
#include "common/rpc/methods.h"
#include "common/version.h"
#include "server/transport/rpc_server.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/end_to_end/local_cluster.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::test {
namespace {

// It has no coordinator for its first `vacancies` answers, and is the coordinator from then on.
class Candidate {
 public:
  explicit Candidate(int vacancies) : vacancies_(vacancies) {
    const auto locate = [this](const auto&, const auto&) -> absl::StatusOr<rpc::Message> {
      v1::LocateReply reply;
      reply.set_protocol_version(kProtocolVersion);
      reply.set_version(Version());
      if (vacancies_-- > 0) reply.set_vacancy("it has no coordinator now");
      return rpc::Message(reply);
    };
    server_ = Must(server::RpcServer::Start(FreshSocket(), {}, 16, access_,
                                            {{rpc::kLocate, server::Unary(locate)}}));
  }

  std::string address() const { return server_->address().ToString(); }

 private:
  std::atomic<int> vacancies_;
  server::AccessControl access_{std::nullopt};
  std::unique_ptr<server::RpcServer> server_;
};

class LocateTest : public testing::Test {
 protected:
  const Address silent_ = FreshSocket();
  const Descriptor listener_ = Must(ListenUnix(silent_, SOCK_STREAM));
};

TEST_F(LocateTest, ASilentDaemonHidesNoElectionsEnd) {
  for (const bool silent_is_first : {true, false}) {
    const Candidate candidate(2);
    const std::string addresses = silent_is_first ? silent_.ToString() + "," + candidate.address()
                                                  : candidate.address() + "," + silent_.ToString();
    EXPECT_EQ(Must(rpc::LocateCoordinator(addresses, absl::ZeroDuration())).ToString(),
              candidate.address());
  }
}

TEST_F(LocateTest, AnElectionWithoutEndIsNamedOnce) {
  const Candidate candidate(std::numeric_limits<int>::max());
  const absl::StatusOr<Address> found =
      rpc::LocateCoordinator(silent_.ToString() + "," + candidate.address(), absl::ZeroDuration());
  EXPECT_EQ(found.status(), Unavailable("cannot reach a zerod daemon at ", silent_.ToString(),
                                        " (no answer within 5s) or ", candidate.address(),
                                        " (it has no coordinator now)"));
}

}  // namespace
}  // namespace zerod::test
