// Finds the state directory of a daemon that was started without --state-dir.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/address.h"

namespace zerod::server {

// Returns where this user's programs keep their state, or an empty string if that is unknown.
std::string StateHome();

// Creates the directory of the daemon that listens at this address on this host, and returns its
// path. Among those of the host's other addresses, it removes the ones that have long been unused
// and hold no job, and logs the ones that hold saved shards but have no daemon.
absl::StatusOr<std::string> MakeDefaultDirectory(const std::string& state_home,
                                                 const Address& listen);

}  // namespace zerod::server
