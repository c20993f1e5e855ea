#include "server/transport/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cstring>
#include <memory>

#include "absl/time/clock.h"
#include "common/os/unix_socket.h"

namespace zerod::server {
namespace {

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

void SetOption(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof(value));
}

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

int AcceptPeer(int listener) {
  const int peer = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  // Out of descriptors, the connection stays pending and would make the caller's loop spin.
  if (peer < 0) absl::SleepFor(absl::Milliseconds(10));
  return peer;
}

}  // namespace zerod::server
