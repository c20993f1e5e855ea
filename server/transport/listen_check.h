// Whether an address is free, and whether other hosts could reach it.
#pragma once

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/os/descriptor.h"

namespace zerod::server {

struct ListenCheck {
  bool local_only = true;  // no other host can connect
  bool wildcard = false;
  // Hold this until the address is bound, so that no other daemon passes the check for that file.
  Descriptor lock;
};

absl::StatusOr<ListenCheck> CheckListenAddress(const Address& address);

// Whether a connection to `address` stays on this host. A name that does not resolve does not.
bool StaysOnHost(const Address& address);

}  // namespace zerod::server
