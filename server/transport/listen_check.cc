#include "server/transport/listen_check.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <filesystem>
#include <memory>

#include "absl/time/clock.h"
#include "common/deadline.h"
#include "common/os/unix_socket.h"

namespace zerod::server {
namespace {

void Classify(const sockaddr* address, ListenCheck& check) {
  if (address->sa_family == AF_INET) {
    const uint32_t ip = ntohl(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr);
    check.local_only &= ip >> 24 == IN_LOOPBACKNET;
    check.wildcard |= ip == INADDR_ANY;
  } else {
    const in6_addr* ip = &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
    check.local_only &= IN6_IS_ADDR_LOOPBACK(ip);
    check.wildcard |= IN6_IS_ADDR_UNSPECIFIED(ip);
  }
}

using Resolved = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<Resolved> Resolve(const Address& address) {
  const addrinfo hints{.ai_flags = AI_PASSIVE | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int error = getaddrinfo(address.name.c_str(), port.c_str(), &hints, &first)) {
    return Invalid(gai_strerror(error));
  }
  return Resolved(first, freeaddrinfo);
}

absl::StatusOr<ListenCheck> CheckTcp(const Address& address) {
  ZEROD_ASSIGN_OR_RETURN(const Resolved resolved, Resolve(address));
  ListenCheck check;
  bool bindable = false;
  int error = 0;
  for (const addrinfo* entry = resolved.get(); entry != nullptr; entry = entry->ai_next) {
    Classify(entry->ai_addr, check);
    const Descriptor probe(socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int on = 1;
    if (probe.valid() && setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == 0 &&
        bind(probe.get(), entry->ai_addr, entry->ai_addrlen) == 0) {
      bindable = true;
    } else if ((error = errno) == EADDRINUSE) {
      return Unavailable("the port is in use; stop what listens there, or choose another port");
    }
  }
  if (!bindable) return Unavailable(std::generic_category().message(error));
  return check;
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
  const absl::StatusOr<Resolved> resolved = Resolve(address);
  if (!resolved.ok()) return false;
  ListenCheck check;
  for (const addrinfo* entry = resolved->get(); entry != nullptr; entry = entry->ai_next) {
    Classify(entry->ai_addr, check);
  }
  return check.local_only;
}

}  // namespace zerod::server
