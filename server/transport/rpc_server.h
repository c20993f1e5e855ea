// Accepts gRPC calls, and serves health checks and reflection.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/rpc/stream.h"
#include "server/transport/access_control.h"
#include "server/transport/listener.h"

namespace zerod::server {

class GrpcServer;

// Tunes malloc for the whole process. Call it before any thread starts.
void TuneAllocator();

// gRPC does not tell a call which socket it came by. So each kind of connection gets a GrpcServer
// of its own, which also keeps one kind from using up the connections of another.
class RpcServer {
 public:
  // Runs on a polling thread, and must not block.
  using Acceptor = std::function<void(std::unique_ptr<rpc::Stream>, const Caller&)>;
  // The keys are names like "zerod.v1.Admin/Locate".
  using Methods = std::map<std::string, Acceptor>;

  // Health checks get NOT_SERVING until SetServing. They and reflection need no token. Over TCP it
  // uses TLS if `tls` has a certificate, and asks for the client's if it has a CA. Renewed
  // certificates serve new connections. `access` outlives it.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const Address& address,
                                                          const Credentials& tls,
                                                          size_t max_connections,
                                                          AccessControl& access,
                                                          const Methods& methods);
  // Every accepted Stream must be gone. The destructor waits briefly for their last messages.
  ~RpcServer();

  // The address has the port that was chosen in place of port 0.
  const Address& address() const { return listener_->address(); }
  // With TLS, the daemon calls itself here, since its certificate need not name a loopback address.
  // The socket needs no credentials, and is closed to other processes. Without TLS it is null.
  const Address* own_socket() const { return own_socket_ ? &own_socket_->address() : nullptr; }
  void SetServing(bool serving);

 private:
  RpcServer(AccessControl& access, Methods methods);
  absl::Status OpenOwnSocket();
  void Route(Descriptor socket);

  AccessControl& access_;
  const Methods methods_;
  Credentials tls_;
  std::unique_ptr<GrpcServer> for_clients_;
  std::unique_ptr<GrpcServer> for_itself_;
  absl::Mutex mutex_;
  // It only tells other users why they are refused, and starts when the first one comes.
  std::unique_ptr<GrpcServer> for_other_users_ ABSL_GUARDED_BY(mutex_);
  bool is_serving_ ABSL_GUARDED_BY(mutex_) = false;
  // These stop before the servers do.
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<Listener> own_socket_;
};

// Serves a call of one request and one reply.
RpcServer::Acceptor Unary(
    std::function<absl::StatusOr<rpc::Message>(const rpc::Message&, const Caller&)> answer);

}  // namespace zerod::server
