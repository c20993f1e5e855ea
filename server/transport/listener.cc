#include "server/transport/listener.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "absl/time/clock.h"
#include "common/deadline.h"
#include "common/os/unix_socket.h"

namespace zerod::server {
namespace {

constexpr int kUnacknowledgedMs = 20'000;  // gRPC's own sockets have the same.

void SetOption(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof(value));
}

union IpAddress {
  bool is_v4() const { return any.sa_family == AF_INET; }

  sockaddr_in6 v6;
  sockaddr_in v4;  // Its port is at the same offset as that of v6.
  sockaddr any;
};

bool IsLoopback(const IpAddress& ip) {
  return ip.is_v4() ? ntohl(ip.v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET
                    : IN6_IS_ADDR_LOOPBACK(&ip.v6.sin6_addr);
}

bool IsWildcard(const IpAddress& ip) {
  return ip.is_v4() ? ip.v4.sin_addr.s_addr == INADDR_ANY
                    : IN6_IS_ADDR_UNSPECIFIED(&ip.v6.sin6_addr);
}

absl::StatusOr<std::vector<IpAddress>> Resolve(const char* host) {
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host, nullptr, &hints, &first)) {
    return Invalid(gai_strerror(error));
  }
  std::vector<IpAddress> found;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    std::memcpy(&found.emplace_back(), entry->ai_addr, entry->ai_addrlen);
  }
  freeaddrinfo(first);
  return found;
}

// Returns no socket, and leaves the reason in errno, if it fails.
Descriptor BindTcp(IpAddress ip, int port) {
  ip.v4.sin_port = htons(port);
  Descriptor fd(socket(ip.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid()) return fd;
  SetOption(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (!ip.is_v4()) SetOption(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  return bind(fd.get(), &ip.any, sizeof(ip)) == 0 ? std::move(fd) : Descriptor();
}

// A port of 0 is replaced by the one that was chosen.
absl::StatusOr<std::vector<Descriptor>> ListenTcp(Address& address) {
  std::vector<Descriptor> sockets;
  const bool is_wildcard = address.name == "0.0.0.0" || address.name == "::";
  // The second wildcard is for hosts without IPv6.
  for (const char* host :
       is_wildcard ? std::vector{"::", "0.0.0.0"} : std::vector{address.name.c_str()}) {
    for (IpAddress ip : Resolve(host).value_or(std::vector<IpAddress>())) {
      Descriptor fd = BindTcp(ip, address.port);
      if (!fd.valid() || listen(fd.get(), SOMAXCONN) != 0) continue;
      if (socklen_t size = sizeof(ip); getsockname(fd.get(), &ip.any, &size) != 0) continue;
      address.port = ntohs(ip.v4.sin_port);
      sockets.push_back(std::move(fd));
    }
    if (!sockets.empty()) return sockets;
  }
  return Errno(("cannot listen on " + address.ToString()).c_str());
}

absl::StatusOr<ListenCheck> CheckTcp(const Address& address) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<IpAddress> ips, Resolve(address.name.c_str()));
  bool bindable = false;
  int error = 0;
  for (const IpAddress& ip : ips) {
    if (BindTcp(ip, address.port).valid()) {
      bindable = true;
    } else if ((error = errno) == EADDRINUSE) {
      return Unavailable("the port is in use; stop what listens there, or choose another port");
    }
  }
  if (!bindable) return Unavailable(std::generic_category().message(error));
  return ListenCheck{std::ranges::all_of(ips, IsLoopback), std::ranges::any_of(ips, IsWildcard)};
}

absl::StatusOr<ListenCheck> CheckUnix(const Address& address) {
  ListenCheck check;
  if (address.kind == Address::Kind::kUnixPath) {
    const std::filesystem::path directory = std::filesystem::path(address.name).parent_path() / ".";
    check.lock = Descriptor(open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!check.lock.valid() || access(directory.c_str(), W_OK) != 0) return Errno("its directory");
    Deadline deadline(absl::Seconds(5));
    while (flock(check.lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      absl::SleepFor(Deadline::kSlice);
      if (!deadline.Continue().ok()) return Unavailable("another process has locked its directory");
    }
    struct stat info {};
    if (lstat(address.name.c_str(), &info) == 0 && !S_ISSOCK(info.st_mode)) {
      return Invalid("it exists and is not a socket");
    }
  }
  if (ConnectUnix(address, SOCK_STREAM).ok()) return Unavailable("the socket is in use");
  return check;
}

}  // namespace

absl::StatusOr<ListenCheck> CheckListenAddress(const Address& address) {
  auto check = address.kind == Address::Kind::kTcp ? CheckTcp(address) : CheckUnix(address);
  if (!check.ok()) return Annotate(check.status(), "cannot listen on " + address.ToString());
  return check;
}

bool StaysOnHost(const Address& address) {
  if (address.kind != Address::Kind::kTcp) return true;
  const absl::StatusOr<std::vector<IpAddress>> ips = Resolve(address.name.c_str());
  return ips.ok() && std::ranges::all_of(*ips, IsLoopback);
}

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
    IpAddress own{};
    socklen_t size = sizeof(own);
    char host[NI_MAXHOST];
    if (getsockname(socket.get(), &own.any, &size) == 0 &&
        getnameinfo(&own.any, size, host, sizeof(host), nullptr, 0, NI_NUMERICHOST) == 0) {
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
