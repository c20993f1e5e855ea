#include "server/transport/listener.h"

#include <filesystem>
#include <future>

#include "common/os/unix_socket.h"
#include "tests/cpp/checks.h"
#include "tests/cpp/scratch_directory.h"

namespace zerod::test {
namespace {

TEST(ListenerTest, ServesAConnectionThatCameBeforeItsStartAndRemovesItsFile) {
  const ScratchDirectory directory;
  const Address address{Address::Kind::kUnixPath, directory / "socket"};
  Descriptor accepted;
  std::promise<std::string> heard;
  std::unique_ptr listener = Must(server::Listener::Bind(address, SOCK_SEQPACKET));
  const Descriptor client = Must(ConnectUnix(address, SOCK_SEQPACKET));
  ASSERT_OK(SendPacket(client, "hello"));

  const auto serve = [&](std::span<const pollfd> results) {
    if (results[0].revents == 0) return;
    std::string packet(16, '\0');
    packet.resize(Must(ReceivePacket(std::exchange(accepted, {}), packet)));
    heard.set_value(packet);
  };
  listener->Start({.accept = [&](Descriptor socket) { accepted = std::move(socket); },
                   .watch =
                       [&] {
                         return std::vector<pollfd>{{accepted.get(), POLLIN}};
                       },
                   .serve = serve});
  EXPECT_EQ(heard.get_future().get(), "hello");

  listener.reset();
  EXPECT_FALSE(std::filesystem::exists(address.name));
}

}  // namespace
}  // namespace zerod::test
