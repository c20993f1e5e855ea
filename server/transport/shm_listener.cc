#include "server/transport/shm_listener.h"

#include <sys/socket.h>

#include "common/os/unix_socket.h"
#include "server/transport/sockets.h"

namespace zerod::server {

absl::StatusOr<std::unique_ptr<ShmListener>> ShmListener::Start(const Address& address,
                                                                Acceptor accept) {
  absl::StatusOr<Descriptor> socket = ListenUnix(address, SOCK_SEQPACKET);
  if (!socket.ok()) return Annotate(socket.status(), address.ToString());
  return std::unique_ptr<ShmListener>(
      new ShmListener(address, *std::move(socket), std::move(accept)));
}

ShmListener::ShmListener(Address address, Descriptor socket, Acceptor accept)
    : address_(std::move(address)), socket_(std::move(socket)) {
  thread_ = std::thread([this, accept = std::move(accept)] {
    while (!stopped_) {
      if (!Poll(socket_, absl::InfiniteDuration()) || stopped_) continue;
      if (Descriptor peer(AcceptPeer(socket_.get())); peer.valid()) accept(std::move(peer));
    }
  });
}

ShmListener::~ShmListener() {
  stopped_ = true;
  shutdown(socket_.get(), SHUT_RDWR);
  thread_.join();
  if (address_.kind == Address::Kind::kUnixPath) unlink(address_.name.c_str());
}

}  // namespace zerod::server
