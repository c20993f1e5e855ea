#include "server/transport/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cstring>

#include "absl/time/clock.h"
#include "common/os/unix_socket.h"

namespace zerod::server {
namespace {

constexpr int kUnacknowledgedMs = 20'000;  // gRPC's own sockets have the same.

void SetOption(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof(value));
}

// A `port` of 0 is replaced by the one that was chosen.
Descriptor ListenAt(const sockaddr* address, socklen_t size, int& port) {
  union {
    sockaddr any;
    sockaddr_in v4;  // Its port is at the same offset as that of v6.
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

absl::StatusOr<std::vector<Descriptor>> ListenTcp(Address& address) {
  std::vector<Descriptor> sockets;
  const bool is_wildcard = address.name == "0.0.0.0" || address.name == "::";
  // The second wildcard is for hosts without IPv6.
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

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Bind(Address address, int unix_type) {
  std::vector<Descriptor> sockets;
  if (address.kind == Address::Kind::kTcp) {
    ZEROD_ASSIGN_OR_RETURN(sockets, ListenTcp(address));
  } else {
    absl::StatusOr<Descriptor> socket = ListenUnix(address, unix_type);
    ZEROD_RETURN_IF_ERROR(Annotate(socket.status(), address.ToString()));
    sockets.push_back(*std::move(socket));
  }
  return std::unique_ptr<Listener>(new Listener(std::move(address), std::move(sockets)));
}

Listener::~Listener() {
  stopped_ = true;
  for (const Descriptor& socket : sockets_) shutdown(socket.get(), SHUT_RDWR);
  if (thread_.joinable()) thread_.join();
  if (address_.kind == Address::Kind::kUnixPath) unlink(address_.name.c_str());
}

std::vector<Address> Listener::SocketAddresses() const {
  if (address_.kind != Address::Kind::kTcp) return {address_};
  std::vector<Address> addresses;
  for (const Descriptor& socket : sockets_) {
    sockaddr_storage storage{};
    auto* const own = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof(storage);
    char host[NI_MAXHOST];
    if (getsockname(socket.get(), own, &size) == 0 &&
        getnameinfo(own, size, host, sizeof(host), nullptr, 0, NI_NUMERICHOST) == 0) {
      addresses.push_back({Address::Kind::kTcp, host, address_.port});
    }
  }
  return addresses;
}

void Listener::Start(Handlers handlers) {
  thread_ = std::thread([this, handlers = std::move(handlers)] { Run(handlers); });
}

void Listener::Run(const Handlers& handlers) {
  while (!stopped_) {
    std::vector<pollfd> waits = handlers.watch ? handlers.watch() : std::vector<pollfd>();
    const size_t watched = waits.size();
    for (const Descriptor& socket : sockets_) waits.push_back({socket.get(), POLLIN});
    if (poll(waits.data(), waits.size(), watched == 0 ? -1 : 1000) < 0 || stopped_) continue;
    if (watched > 0) handlers.serve(std::span(waits).first(watched));
    for (const pollfd& wait : std::span(waits).subspan(watched)) {
      if (wait.revents == 0 || stopped_) continue;
      Descriptor peer(accept4(wait.fd, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (!peer.valid()) {
        // Out of descriptors, the connection stays pending and would make this loop spin.
        absl::SleepFor(absl::Milliseconds(10));
        continue;
      }
      if (address_.kind == Address::Kind::kTcp) {
        SetOption(peer.get(), IPPROTO_TCP, TCP_NODELAY, 1);
        SetOption(peer.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, kUnacknowledgedMs);
      }
      handlers.accept(std::move(peer));
    }
  }
}

}  // namespace zerod::server
