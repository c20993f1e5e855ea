#include "server/transport/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <sys/stat.h>

#include <chrono>
#include <deque>

#include "absl/time/clock.h"
#include "common/protocol.h"
#include "common/status.h"
#include "server/transport/server_tls.h"

namespace zerod::server {
namespace {

constexpr absl::Duration kSweepPeriod = absl::Milliseconds(50);

ino_t InodeOf(int socket) {
  struct stat info {};
  return fstat(socket, &info) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

void SetLimits(grpc::ServerBuilder& builder) {
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 10'000);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 20'000);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 16);
  builder.SetMaxReceiveMessageSize(kMaxControlMessageBytes);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(32));  // one per reflection call
}

}  // namespace

// What the code generator would make of a service whose methods all take raw bytes. Unlike gRPC's
// generic service, it is listed by reflection.
class RawService final : public grpc::Service {
 public:
  using Acceptor = GrpcServer::Methods::mapped_type;

  void Add(const std::string& name, Acceptor accept) {
    const Method& method = methods_.emplace_back(Method{"/" + name, std::move(accept)});
    AddMethod(new grpc::internal::RpcServiceMethod(
        method.path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
    MarkMethodRaw(static_cast<int>(methods_.size()) - 1);
  }

  void Listen(const std::shared_ptr<rpc::Poller>& poller, const Admission& admission) {
    admission_ = admission;
    for (size_t index = 0; index < methods_.size(); ++index) AwaitCall(index, poller);
  }

 private:
  struct Method {
    std::string path;
    Acceptor accept;
  };

  void AwaitCall(size_t index, const std::shared_ptr<rpc::Poller>& poller) {
    auto* const queue = static_cast<grpc::ServerCompletionQueue*>(poller->queue());
    const auto call = std::make_shared<ServerCall>(poller, methods_[index].path);
    poller->Run(
        [&](void* tag) {
          RequestAsyncBidiStreaming(static_cast<int>(index), &call->context, &call->stream, queue,
                                    queue, tag);
        },
        [this, index, poller, call](bool ok) {
          if (!ok) return;
          AwaitCall(index, poller);
          admission_(call, [this, index, call](const absl::StatusOr<Caller>& caller) {
            auto stream = std::make_unique<rpc::Stream>(call);
            caller.ok() ? methods_[index].accept(std::move(stream), *caller)
                        : stream->Finish(caller.status());
          });
        });
  }

  std::deque<Method> methods_;  // gRPC keeps pointers to the paths
  Admission admission_;
};

GrpcServer::GrpcServer(size_t max_connections) : max_connections_(max_connections) {}

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const Options& options,
                                                              const Methods& methods) {
  ZEROD_RETURN_IF_ERROR(rpc::InitializeGrpc());
  [[maybe_unused]] static const bool has_plugins = [] {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    return true;
  }();
  std::unique_ptr<GrpcServer> self(new GrpcServer(options.max_connections));
  grpc::ServerBuilder builder;
  SetLimits(builder);
  self->acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      options.tls.tls_cert.empty() ? grpc::InsecureServerCredentials() : ServerTls(options.tls));
  for (const auto& [name, accept] : methods) {
    std::unique_ptr<RawService>& service = self->services_[name.substr(0, name.find('/'))];
    if (!service) service = std::make_unique<RawService>();
    service->Add(name, accept);
  }
  for (const auto& [name, service] : self->services_) builder.RegisterService(service.get());
  std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  self->server_ = builder.BuildAndStart();
  self->poller_ = std::make_shared<rpc::Poller>(std::move(queue), options.threads);
  if (!self->server_) return Unavailable("gRPC cannot start a server");
  for (const auto& [name, service] : self->services_) {
    service->Listen(self->poller_, options.admission);
  }
  self->SetServing(false);
  return self;
}

GrpcServer::~GrpcServer() {
  if (server_) server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(300));
  poller_->Stop();
}

bool GrpcServer::Serve(Descriptor socket) {
  connections_.erase(socket.get());
  if (!HasRoom()) return false;
  connections_[socket.get()] = InodeOf(socket.get());
  grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
  connection.fd = socket.Release();
  acceptor_->HandleNewConnection(&connection);
  return true;
}

void GrpcServer::SetServing(bool serving) {
  grpc::HealthCheckServiceInterface& health = *server_->GetHealthCheckService();
  health.SetServingStatus("", serving);
  for (const auto& [name, service] : services_) health.SetServingStatus(name, serving);
}

bool GrpcServer::HasRoom() {
  if (connections_.size() >= max_connections_ && absl::Now() - swept_ >= kSweepPeriod) {
    absl::erase_if(connections_,
                   [](const auto& each) { return InodeOf(each.first) != each.second; });
    // Only a sweep that freed nothing delays the next.
    if (connections_.size() >= max_connections_) swept_ = absl::Now();
  }
  return connections_.size() < max_connections_;
}

}  // namespace zerod::server
