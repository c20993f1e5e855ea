#include "common/security/local_daemon.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pwd.h>
#include <sys/socket.h>

#include <array>
#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "common/os/peer_user.h"
#include "common/os/unix_socket.h"
#include "common/text.h"

namespace zerod {
namespace {

constexpr absl::Duration kConnectTimeout = absl::Seconds(20);  // as on gRPC's own sockets
constexpr int kPollMs = 10;

using Candidates = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

// Returns null unless the host is numeric or `localhost`, so it asks no name server.
Candidates CandidatesOf(const Address& address) {
  const bool is_named = absl::EqualsIgnoreCase(address.name, "localhost");
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  // Without a host, it gives the loopback address of each IP version.
  const int error = getaddrinfo(is_named ? nullptr : address.name.c_str(),
                                std::to_string(address.port).c_str(), &hints, &first);
  return {error == 0 ? first : nullptr, freeaddrinfo};
}

// A connection to a wildcard goes to loopback too.
bool LeadsToLoopback(const sockaddr* address) {
  const auto is_loopback = [](uint32_t ip) {
    return ntohl(ip) >> 24 == IN_LOOPBACKNET || ip == INADDR_ANY;
  };
  if (address->sa_family == AF_INET) {
    return is_loopback(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr);
  }
  const in6_addr* ip = &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  if (IN6_IS_ADDR_V4MAPPED(ip)) return is_loopback(ip->s6_addr32[3]);
  return IN6_IS_ADDR_LOOPBACK(ip) || IN6_IS_ADDR_UNSPECIFIED(ip);
}

absl::Status Failure(int error) { return Unavailable(std::generic_category().message(error)); }

absl::StatusOr<Descriptor> ConnectTcp(const addrinfo& target, const Credentials& credentials,
                                      const std::atomic<bool>& is_cancelled) {
  Descriptor fd(socket(target.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int on = 1;
  if (!fd.valid() || setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) != 0 ||
      (connect(fd.get(), target.ai_addr, target.ai_addrlen) != 0 && errno != EINPROGRESS)) {
    return Failure(errno);
  }
  const absl::Time deadline = absl::Now() + kConnectTimeout;
  pollfd wait{.fd = fd.get(), .events = POLLOUT | POLLRDHUP};
  for (bool is_connected = false; !is_cancelled && absl::Now() < deadline;) {
    is_connected |= poll(&wait, 1, kPollMs) > 0;
    if (!is_connected) continue;
    absl::Status verdict = CheckDaemonUser(fd, credentials);
    // A connection that has been reset has no other end, which would pass the check.
    if (pollfd end{.fd = fd.get(), .events = POLLRDHUP}; poll(&end, 1, 0) > 0) {
      int error = 0;
      socklen_t size = sizeof(error);
      getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &error, &size);
      return error != 0 ? Failure(error) : Unavailable("the connection was closed");
    }
    if (verdict.ok()) return fd;
    if (!absl::IsUnavailable(verdict)) return verdict;
    // A daemon sends data once it has accepted. Data that has come already would end each poll.
    wait.events = (wait.revents & POLLIN) == 0 && wait.events != 0 ? POLLIN : 0;
  }
  return Unavailable("it does not accept the connection");
}

}  // namespace

bool IsLocal(const Address& address) {
  if (address.kind != Address::Kind::kTcp) return true;
  const Candidates candidates = CandidatesOf(address);
  return candidates && LeadsToLoopback(candidates->ai_addr);
}

absl::StatusOr<uid_t> FindUser(const std::string& user) {
  if (uid_t uid = 0; absl::SimpleAtoi(user, &uid)) return uid;
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16384> text{};
  getpwnam_r(user.c_str(), &entry, text.data(), text.size(), &found);
  if (found != nullptr) return found->pw_uid;
  return Invalid("the daemon's user is given as '", Printable(user),
                 "', but this host has no such user; give a name, a uid or ", kAnyUser);
}

absl::Status CheckDaemonUser(const Descriptor& socket, const Credentials& credentials) {
  if (!credentials.token.empty() || credentials.daemon_user == kAnyUser) return absl::OkStatus();
  const absl::StatusOr<uid_t> user = PeerUser(socket.get());
  // Only root can lead a port into another network namespace, as a container engine does.
  if (absl::IsNotFound(user.status())) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(user.status());
  if (*user == 0 || *user == geteuid()) return absl::OkStatus();
  if (!credentials.daemon_user.empty()) {
    ZEROD_ASSIGN_OR_RETURN(const uid_t trusted, FindUser(credentials.daemon_user));
    if (*user == trusted) return absl::OkStatus();
  }
  return Fail(absl::StatusCode::kUnauthenticated,
              "what listens there belongs to another user (uid ", *user,
              "), so it was sent nothing; start a daemon of your own at another address, or set "
              "ZEROD_TOKEN_FILE if that one has tokens, or trust it with ZEROD_DAEMON_USER=",
              *user);
}

absl::StatusOr<Descriptor> ConnectToLocalDaemon(const Address& address,
                                                const Credentials& credentials,
                                                const std::atomic<bool>& is_cancelled) {
  if (address.kind != Address::Kind::kTcp) {
    ZEROD_ASSIGN_OR_RETURN(Descriptor socket, ConnectUnix(address, SOCK_STREAM));
    ZEROD_RETURN_IF_ERROR(CheckDaemonUser(socket, credentials));
    return socket;
  }
  absl::Status failure = Invalid(address.ToString(), " is not a local address");
  const Candidates candidates = CandidatesOf(address);
  for (const addrinfo* each = candidates.get(); each != nullptr; each = each->ai_next) {
    absl::StatusOr<Descriptor> socket = ConnectTcp(*each, credentials, is_cancelled);
    if (socket.ok()) return socket;
    if (!absl::IsUnauthenticated(failure)) failure = socket.status();
  }
  return failure;
}

}  // namespace zerod
