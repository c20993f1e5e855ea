#include "common/os/unix_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cstring>

namespace zerod {
namespace {

struct SocketAddress {
  explicit SocketAddress(const Address& address) {
    const size_t start = address.kind == Address::Kind::kUnixAbstract ? 1 : 0;
    const size_t copied = address.name.copy(value.sun_path + start, sizeof(value.sun_path) - 1);
    size = offsetof(sockaddr_un, sun_path) + 1 + copied;
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&value); }

  sockaddr_un value{.sun_family = AF_UNIX};
  socklen_t size;
};

absl::StatusOr<Descriptor> OpenSocket(int type) {
  Descriptor fd(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid()) return Errno("cannot open a socket");
  return fd;
}

union Control {
  cmsghdr header;
  char bytes[CMSG_SPACE(sizeof(int))];
};

}  // namespace

absl::StatusOr<Descriptor> ConnectUnix(const Address& address, int type) {
  ZEROD_ASSIGN_OR_RETURN(Descriptor fd, OpenSocket(type));
  const SocketAddress target(address);
  if (connect(fd.get(), target.get(), target.size) != 0) return Errno("cannot connect");
  return fd;
}

absl::StatusOr<Descriptor> ListenUnix(const Address& address, int type) {
  struct stat info {};
  if (address.kind == Address::Kind::kUnixPath && lstat(address.name.c_str(), &info) == 0 &&
      S_ISSOCK(info.st_mode) && !ConnectUnix(address, type).ok()) {
    unlink(address.name.c_str());
  }
  ZEROD_ASSIGN_OR_RETURN(Descriptor fd, OpenSocket(type));
  const SocketAddress own(address);
  if (bind(fd.get(), own.get(), own.size) != 0 || listen(fd.get(), SOMAXCONN) != 0) {
    return Errno("cannot listen");
  }
  // As with a port, the daemon decides who is served. The socket's directory limits who connects.
  if (address.kind == Address::Kind::kUnixPath && chmod(address.name.c_str(), 0666) != 0) {
    return Errno("cannot open it to other users");
  }
  return fd;
}

bool Poll(const Descriptor& fd, absl::Duration timeout) {
  pollfd entry{.fd = fd.get(), .events = POLLIN};
  const timespec limit = absl::ToTimespec(std::max(timeout, absl::ZeroDuration()));
  return ppoll(&entry, 1, timeout == absl::InfiniteDuration() ? nullptr : &limit, nullptr) > 0;
}

absl::Status SendPacket(const Descriptor& socket, std::string_view packet,
                        const Descriptor* attached) {
  iovec data{const_cast<char*>(packet.data()), packet.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  Control control{};
  if (attached != nullptr) {
    message.msg_control = &control;
    message.msg_controllen = sizeof(control);
    control.header.cmsg_len = CMSG_LEN(sizeof(int));
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    const int fd = attached->get();
    std::memcpy(control.bytes + CMSG_LEN(0), &fd, sizeof(fd));
  }
  if (sendmsg(socket.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0) return absl::OkStatus();
  return errno == EPIPE ? Unavailable("the connection was closed") : Errno("cannot send");
}

absl::StatusOr<size_t> ReceivePacket(const Descriptor& socket, std::span<char> packet,
                                     Descriptor* attached) {
  iovec data{packet.data(), packet.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  Control control{};
  if (attached != nullptr) {
    message.msg_control = &control;
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }
  const ssize_t size = recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  if (size < 0) return Errno("cannot receive");
  if (attached != nullptr && control.header.cmsg_len == CMSG_LEN(sizeof(int)) &&
      control.header.cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, control.bytes + CMSG_LEN(0), sizeof(fd));
    *attached = Descriptor(fd);
  }
  if (size == 0) return Unavailable("the connection was closed");
  if ((message.msg_flags & MSG_TRUNC) != 0) return Invalid("a packet is too large");
  return static_cast<size_t>(size);
}

}  // namespace zerod
