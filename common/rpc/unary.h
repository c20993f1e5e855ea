// Calls with one request and one reply.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/deadline.h"
#include "common/rpc/message.h"
#include "zerod/credentials.h"

namespace zerod::rpc {

// Returns the cause of a failed connection, without the boilerplate that gRPC wraps it in.
std::string Cause(const absl::Status& status);

absl::Status CallUnary(const Address& address, const std::string& method,
                       const google::protobuf::MessageLite& request,
                       google::protobuf::MessageLite& reply, Deadline deadline,
                       const Credentials& credentials = {});

}  // namespace zerod::rpc
