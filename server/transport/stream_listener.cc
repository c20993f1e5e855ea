#include "server/transport/stream_listener.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "absl/time/clock.h"
#include "common/os/unix_socket.h"
#include "server/transport/sockets.h"

namespace zerod::server {
namespace {

constexpr int kUnacknowledgedMs = 20'000;  // as on gRPC's own sockets
constexpr absl::Duration kSweepPeriod = absl::Milliseconds(50);

ino_t InodeOf(int socket) {
  struct stat info {};
  return fstat(socket, &info) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

}  // namespace

absl::StatusOr<std::unique_ptr<StreamListener>> StreamListener::Bind(const Address& address) {
  Address bound = address;
  std::vector<Descriptor> sockets;
  if (address.kind == Address::Kind::kTcp) {
    ZEROD_ASSIGN_OR_RETURN(sockets, ListenTcp(bound));
  } else {
    absl::StatusOr<Descriptor> socket = ListenUnix(address, SOCK_STREAM);
    ZEROD_RETURN_IF_ERROR(Annotate(socket.status(), address.ToString()));
    sockets.push_back(*std::move(socket));
  }
  std::unique_ptr<StreamListener> listener(new StreamListener());
  listener->address_ = std::move(bound);
  listener->sockets_ = std::move(sockets);
  return listener;
}

StreamListener::~StreamListener() {
  stopped_ = true;
  for (const Descriptor& socket : sockets_) shutdown(socket.get(), SHUT_RDWR);
  if (thread_.joinable()) thread_.join();
  if (address_.kind == Address::Kind::kUnixPath) unlink(address_.name.c_str());
}

void StreamListener::Start(size_t max_connections, Handlers handlers) {
  thread_ = std::thread([this, max_connections, handlers = std::move(handlers)] {
    std::vector<pollfd> waits;
    waits.reserve(sockets_.size());
    for (const Descriptor& socket : sockets_)
      waits.push_back({.fd = socket.get(), .events = POLLIN});
    while (!stopped_) {
      if (poll(waits.data(), waits.size(), -1) <= 0) continue;
      for (size_t i = 0; i < waits.size() && !stopped_; ++i) {
        if (waits[i].revents != 0) AcceptOne(sockets_[i], max_connections, handlers);
      }
    }
  });
}

void StreamListener::AcceptOne(const Descriptor& socket, size_t max_connections,
                               const Handlers& handlers) {
  const int peer = AcceptPeer(socket.get());
  if (peer < 0) return;
  connections_.erase(peer);
  if (!HasRoom(max_connections)) {
    close(peer);
    return handlers.refused();
  }
  SetOption(peer, IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(peer, IPPROTO_TCP, TCP_USER_TIMEOUT, kUnacknowledgedMs);
  connections_[peer] = InodeOf(peer);
  handlers.accept(peer);
}

bool StreamListener::HasRoom(size_t max_connections) {
  if (connections_.size() >= max_connections && absl::Now() - swept_ >= kSweepPeriod) {
    absl::erase_if(connections_,
                   [](const auto& each) { return InodeOf(each.first) != each.second; });
    // Only a sweep that freed nothing delays the next.
    if (connections_.size() >= max_connections) swept_ = absl::Now();
  }
  return connections_.size() < max_connections;
}

}  // namespace zerod::server
