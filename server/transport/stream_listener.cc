#include "server/transport/stream_listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cstring>

#include "absl/time/clock.h"
#include "common/os/unix_socket.h"

namespace zerod::server {
namespace {

constexpr int kUnacknowledgedMs = 20'000;  // as on gRPC's own sockets
constexpr absl::Duration kSweepPeriod = absl::Milliseconds(50);

void SetOption(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof(value));
}

ino_t InodeOf(int socket) {
  struct stat info {};
  return fstat(socket, &info) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

// A `port` of 0 is replaced by the one that was chosen.
Descriptor ListenAt(const sockaddr* address, socklen_t size, int& port) {
  union {
    sockaddr any;
    sockaddr_in v4;  // its port lies where that of v6 does
    sockaddr_in6 v6;
  } own{};
  std::memcpy(&own, address, size);
  own.v4.sin_port = htons(port);
  Descriptor fd(socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  SetOption(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (address->sa_family == AF_INET6) SetOption(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(fd.get(), &own.any, size) != 0 || listen(fd.get(), SOMAXCONN) != 0 ||
      getsockname(fd.get(), &own.any, &size) != 0) {
    return {};
  }
  port = ntohs(own.v4.sin_port);
  return fd;
}

}  // namespace

absl::StatusOr<std::vector<Descriptor>> ListenTcp(Address& address) {
  std::vector<Descriptor> sockets;
  const bool is_wildcard = address.name == "0.0.0.0" || address.name == "::";
  // The second is for hosts without IPv6.
  for (const char* host :
       is_wildcard ? std::vector{"::", "0.0.0.0"} : std::vector{address.name.c_str()}) {
    const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
    addrinfo* first = nullptr;
    if (getaddrinfo(host, nullptr, &hints, &first) != 0) continue;
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
    for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
      Descriptor socket = ListenAt(entry->ai_addr, entry->ai_addrlen, address.port);
      if (socket.valid()) sockets.push_back(std::move(socket));
    }
    if (!sockets.empty()) return sockets;
  }
  return Errno(("cannot listen on " + address.ToString()).c_str());
}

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
  const int peer = accept4(socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  // Out of descriptors, the connection stays pending and would make the loop spin.
  if (peer < 0) return absl::SleepFor(absl::Milliseconds(10));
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
