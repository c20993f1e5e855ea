#include "common/os/peer_user.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <array>
#include <cstring>
#include <fstream>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/os/descriptor.h"

namespace zerod {
namespace {

// One end of a TCP connection. An IPv4 address is in the form that IPv6 maps it to.
struct TcpEnd {
  bool is_v4() const { return words[0] == 0 && words[1] == 0 && words[2] == htonl(0xffff); }

  // Formats the end as /proc/net/tcp or /proc/net/tcp6 prints it.
  std::string InProc(bool as_v4) const {
    std::string text;
    for (size_t i = as_v4 ? 3 : 0; i < 4; ++i) absl::StrAppendFormat(&text, "%08X", words[i]);
    return absl::StrFormat("%s:%04X", text, ntohs(port));
  }

  // Both are in network byte order.
  std::array<uint32_t, 4> words{};
  uint16_t port = 0;
};

// `get` is getsockname or getpeername.
absl::StatusOr<TcpEnd> EndOf(int socket, decltype(getsockname) get) {
  union {
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
  } address{};
  socklen_t size = sizeof(address);
  if (get(socket, &address.any, &size) != 0) return Errno("the connection has no address");
  if (address.any.sa_family == AF_INET) {
    return TcpEnd{{0, 0, htonl(0xffff), address.v4.sin_addr.s_addr}, address.v4.sin_port};
  }
  TcpEnd end{.port = address.v6.sin6_port};
  std::memcpy(end.words.data(), &address.v6.sin6_addr, sizeof(end.words));
  return end;
}

// A socket without an inode belongs to no process. One in another state is closing.
bool IsOpen(int state, uint64_t inode) { return state == TCP_ESTABLISHED && inode != 0; }

absl::Status NotOpen() { return Unavailable("its socket is not open"); }

absl::StatusOr<uid_t> TcpPeerUserFromDiag(int connection) {
  ZEROD_ASSIGN_OR_RETURN(const TcpEnd own, EndOf(connection, getsockname));
  ZEROD_ASSIGN_OR_RETURN(const TcpEnd peer, EndOf(connection, getpeername));
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header = {sizeof(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0};
  request.body.sdiag_family = AF_INET6;  // The kernel looks up a mapped address as IPv4.
  request.body.sdiag_protocol = IPPROTO_TCP;
  request.body.idiag_states = ~0U;
  inet_diag_sockid& id = request.body.id;
  id.idiag_sport = peer.port;
  id.idiag_dport = own.port;
  std::memcpy(id.idiag_src, peer.words.data(), sizeof(id.idiag_src));
  std::memcpy(id.idiag_dst, own.words.data(), sizeof(id.idiag_dst));
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  // The kernel has queued its reply by the time that `send` returns.
  const Descriptor kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (!kernel.valid() || send(kernel.get(), &request, sizeof(request), 0) < 0 ||
      recv(kernel.get(), &reply, sizeof(reply), MSG_DONTWAIT) != ssize_t{sizeof(reply)} ||
      reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return absl::UnimplementedError("sock_diag does not know the socket");
  }
  // If it has no such connection, the kernel answers with the socket that listens at that address.
  if (reply.body.idiag_state == TCP_LISTEN) return absl::NotFoundError("its socket is not here");
  if (!IsOpen(reply.body.idiag_state, reply.body.idiag_inode)) return NotOpen();
  return reply.body.idiag_uid;
}

}  // namespace

absl::StatusOr<ucred> UnixPeer(int socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return Errno("SO_PEERCRED");
  return peer;
}

absl::StatusOr<uid_t> PeerUser(int socket) {
  sockaddr own{};
  socklen_t size = sizeof(own);
  if (getsockname(socket, &own, &size) == 0 && own.sa_family == AF_UNIX) {
    ZEROD_ASSIGN_OR_RETURN(const ucred peer, UnixPeer(socket));
    return peer.uid;
  }
  const absl::StatusOr<uid_t> user = TcpPeerUserFromDiag(socket);
  return absl::IsUnimplemented(user.status()) ? TcpPeerUserFromProc(socket) : user;
}

absl::StatusOr<uid_t> TcpPeerUserFromProc(int socket) {
  enum Column { kLocal = 1, kRemote = 2, kState = 3, kUser = 7, kInode = 9 };
  ZEROD_ASSIGN_OR_RETURN(const TcpEnd own, EndOf(socket, getsockname));
  ZEROD_ASSIGN_OR_RETURN(const TcpEnd peer, EndOf(socket, getpeername));
  // A socket of either family can connect to an IPv4 address.
  for (const bool as_v4 : {false, true}) {
    if (as_v4 && !peer.is_v4()) break;
    const std::string local = peer.InProc(as_v4);
    const std::string remote = own.InProc(as_v4);
    std::ifstream table(as_v4 ? "/proc/self/net/tcp" : "/proc/self/net/tcp6");
    for (std::string line; std::getline(table, line);) {
      const std::vector<absl::string_view> row = absl::StrSplit(line, ' ', absl::SkipEmpty());
      int state = 0;
      uid_t user = 0;
      uint64_t inode = 0;
      if (row.size() > kInode && row[kLocal] == local && row[kRemote] == remote &&
          absl::SimpleHexAtoi(row[kState], &state) && absl::SimpleAtoi(row[kUser], &user) &&
          absl::SimpleAtoi(row[kInode], &inode)) {
        if (!IsOpen(state, inode)) return NotOpen();
        return user;
      }
    }
  }
  return absl::NotFoundError("neither sock_diag nor /proc/net/tcp lists its socket");
}

}  // namespace zerod
