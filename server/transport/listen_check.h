// What can be said about an address before gRPC listens on it. gRPC itself gives no reason when it
// cannot, and takes over a unix socket that another daemon is using.
#pragma once

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/os/descriptor.h"

namespace zerod::server {

struct ListenCheck {
  bool local_only = true;  // no other host can connect
  bool wildcard = false;
  // Hold it until gRPC listens, so that no other daemon passes the check for the same socket file.
  Descriptor lock;
};

absl::StatusOr<ListenCheck> CheckListenAddress(const Address& address);

}  // namespace zerod::server
