// Any user of a host can listen at a loopback port or a unix socket. So a client that cannot know
// its daemon by a token or TLS asks the kernel whose it is.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <string>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/os/descriptor.h"
#include "zerod/credentials.h"

namespace zerod {

// Whether `address` is a unix socket, `localhost` or a numeric loopback address. The host's own
// name is none of these, whatever it resolves to.
bool IsLocal(const Address& address);

// `user` is a name or a uid.
absl::StatusOr<uid_t> FindUser(const std::string& user);

// Passes if the other end of `socket` is this process's user's, root's or `daemon_user`'s, or if a
// token will decide. Fails with UNAVAILABLE while a TCP connection has not been accepted.
absl::Status CheckDaemonUser(const Descriptor& socket, const Credentials& credentials);

// Connects to an address that IsLocal, and sends nothing. The socket has passed CheckDaemonUser,
// and does not block. Setting `is_cancelled` ends the wait for the daemon to accept.
absl::StatusOr<Descriptor> ConnectToLocalDaemon(const Address& address,
                                                const Credentials& credentials,
                                                const std::atomic<bool>& is_cancelled);

}  // namespace zerod
