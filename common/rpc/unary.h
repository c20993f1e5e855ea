// Calls with one request and one reply.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/deadline.h"
#include "common/rpc/message.h"
#include "zerod/credentials.h"

namespace zerod::rpc {

// gRPC wraps the cause of a failed connection in words that say nothing.
std::string Cause(const absl::Status& status);

absl::Status CallUnary(const Address& address, const std::string& method,
                       const google::protobuf::MessageLite& request,
                       google::protobuf::MessageLite& reply, Deadline deadline,
                       const Credentials& credentials = {});

// Asks the daemons in `addresses`, which are separated by commas, where the coordinator is. Daemons
// that refuse the connection are tried again for `patience`; with any at all, it also waits out an
// election. `check` may end the wait.
absl::StatusOr<Address> LocateCoordinator(const std::string& addresses, absl::Duration patience,
                                          const std::function<absl::Status()>& check = nullptr,
                                          const Credentials& credentials = {});

}  // namespace zerod::rpc
