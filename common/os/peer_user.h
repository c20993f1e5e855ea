// Asks the kernel which user is at the other end of a connection.
#pragma once

#include <sys/socket.h>
#include <sys/types.h>

#include "absl/status/statusor.h"

namespace zerod {

// Returns the process that connected to a unix socket or began to listen at it, as it was then.
absl::StatusOr<ucred> UnixPeer(int socket);

// Takes a unix socket or a TCP connection. Over TCP it fails with NOT_FOUND if the other end is not
// in this network namespace, and with UNAVAILABLE if that is closed or not yet accepted: the kernel
// may report such a socket as root's.
absl::StatusOr<uid_t> PeerUser(int socket);

// PeerUser falls back on this where the kernel lacks sock_diag. It reads the table of all sockets.
absl::StatusOr<uid_t> TcpPeerUserFromProc(int socket);

}  // namespace zerod
