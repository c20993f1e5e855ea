// A connection that lasts over many calls, each with one request and one reply.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/address.h"
#include "common/rpc/message.h"
#include "zerod/credentials.h"

namespace grpc {
class Channel;
}

namespace zerod::rpc {

// Thread-safe. After a failure gRPC waits ever longer before it connects again, so make a new one.
class Connection {
 public:
  // Headers are sent with every call. The credentials' token is not.
  using Headers = std::vector<std::pair<std::string, std::string>>;

  static absl::StatusOr<Connection> Open(const Address& address, const Credentials& credentials,
                                         Headers headers);

  absl::Status Call(const std::string& method, const google::protobuf::MessageLite& request,
                    google::protobuf::MessageLite& reply, absl::Duration timeout) const;

 private:
  Connection(std::shared_ptr<grpc::Channel> channel, Headers headers)
      : channel_(std::move(channel)), headers_(std::move(headers)) {}

  std::shared_ptr<grpc::Channel> channel_;
  Headers headers_;
};

}  // namespace zerod::rpc
