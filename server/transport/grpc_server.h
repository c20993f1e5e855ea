// One gRPC server, for connections that have been accepted elsewhere and are all admitted alike.
#pragma once

#include <grpcpp/server_builder.h>
#include <sys/types.h>

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/os/descriptor.h"
#include "server/transport/server_call.h"

namespace zerod::server {

class RawService;

class GrpcServer {
 public:
  // The keys are names like "zerod.v1.Admin/Locate".
  using Methods =
      std::map<std::string, std::function<void(std::unique_ptr<rpc::Stream>, const Caller&)>>;

  struct Options {
    Credentials tls = {};  // It uses TLS if they have a certificate.
    Admission admission = {};
    size_t max_connections = 16;
    int threads = 1;
  };

  // Health checks and reflection bypass the admission. Health begins as NOT_SERVING.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const Options& options,
                                                           const Methods& methods);
  // Waits briefly for the last messages to go out.
  ~GrpcServer();

  // Takes over the socket. At the limit on connections it closes it, and returns false. Only one
  // thread may call this.
  bool Serve(Descriptor socket);
  void SetServing(bool serving);

 private:
  explicit GrpcServer(size_t max_connections);
  bool HasRoom();

  std::shared_ptr<rpc::Poller> poller_;
  std::map<std::string, std::unique_ptr<RawService>> services_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  const size_t max_connections_;
  // Each connection's inode, by descriptor. gRPC closes one silently, but the inode then differs.
  absl::flat_hash_map<int, ino_t> connections_;
  absl::Time swept_;
};

}  // namespace zerod::server
