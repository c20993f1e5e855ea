// What the daemon's listeners share.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/os/descriptor.h"

namespace zerod::server {

void SetOption(int socket, int level, int option, int value);

// At each of the host's addresses; either wildcard means both versions of IP. A port of 0 is
// replaced by the one that was chosen.
absl::StatusOr<std::vector<Descriptor>> ListenTcp(Address& address);

// The caller owns it, and it does not block. -1, after a pause, if there is none to be had.
int AcceptPeer(int listener);

}  // namespace zerod::server
