#include "server/transport/rpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>

#include <algorithm>
#include <chrono>
#include <deque>

#include "common/os/host.h"
#include "common/protocol.h"
#include "common/rpc/call.h"
#include "common/status.h"

namespace zerod::server {
namespace {

class ServerCall final : public rpc::Call {
 public:
  using Call::Call;

  grpc::ServerContext context;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream{&context};

 private:
  void Read(grpc::ByteBuffer* buffer, void* tag) override { stream.Read(buffer, tag); }
  void Write(const grpc::ByteBuffer& buffer, void* tag) override { stream.Write(buffer, tag); }
  void SendStatus(const grpc::Status& status, void* tag) override { stream.Finish(status, tag); }
  void TryCancel() override { context.TryCancel(); }
};

// What the code generator would make of a service whose methods all take raw bytes. Unlike gRPC's
// generic service, it is listed by reflection.
class RawService final : public grpc::Service {
 public:
  void Add(const std::string& name, RpcServer::Acceptor accept) {
    const Method& method = methods_.emplace_back(Method{"/" + name, std::move(accept)});
    AddMethod(new grpc::internal::RpcServiceMethod(
        method.path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
    MarkMethodRaw(static_cast<int>(methods_.size()) - 1);
  }

  void Listen(const std::shared_ptr<rpc::Poller>& poller) {
    for (size_t index = 0; index < methods_.size(); ++index) AwaitCall(index, poller);
  }

 private:
  struct Method {
    std::string path;
    RpcServer::Acceptor accept;
  };

  void AwaitCall(size_t index, const std::shared_ptr<rpc::Poller>& poller) {
    auto* const queue = static_cast<grpc::ServerCompletionQueue*>(poller->queue());
    const auto call = std::make_shared<ServerCall>(poller);
    poller->Run(
        [&](void* tag) {
          RequestAsyncBidiStreaming(static_cast<int>(index), &call->context, &call->stream, queue,
                                    queue, tag);
        },
        [this, index, poller, call](bool ok) {
          if (!ok) return;
          AwaitCall(index, poller);
          methods_[index].accept(std::make_unique<rpc::Stream>(call));
        });
  }

  std::deque<Method> methods_;  // gRPC keeps pointers to the paths
};

}  // namespace

struct RpcServer::Impl {
  std::shared_ptr<rpc::Poller> poller;
  std::map<std::string, RawService> services;
  std::unique_ptr<grpc::Server> server;
};

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const Address& address,
                                                            const Methods& methods) {
  ZEROD_RETURN_IF_ERROR(rpc::InitializeGrpc());
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(address.ToString(), grpc::InsecureServerCredentials(), &port);
  // Otherwise a second daemon would bind the port in silence, and take some of the connections.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 10'000);
  builder.SetMaxReceiveMessageSize(kMaxControlMessageBytes);

  auto impl = std::make_unique<Impl>();
  for (const auto& [name, accept] : methods) {
    impl->services[name.substr(0, name.find('/'))].Add(name, accept);
  }
  for (auto& [name, service] : impl->services) builder.RegisterService(&service);
  std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  impl->server = builder.BuildAndStart();
  impl->poller =
      std::make_shared<rpc::Poller>(std::move(queue), std::clamp(UsableCpus() / 4, 2, 8));
  if (!impl->server || port == 0) {
    impl->poller->Stop();
    return Unavailable("cannot listen on ", address.ToString());
  }
  for (auto& [name, service] : impl->services) service.Listen(impl->poller);

  Address bound = address;
  if (bound.kind == Address::Kind::kTcp) bound.port = port;
  std::unique_ptr<RpcServer> server(new RpcServer(std::move(bound), std::move(impl)));
  server->SetServing(false);
  return server;
}

RpcServer::RpcServer(Address address, std::unique_ptr<Impl> impl)
    : address_(std::move(address)), impl_(std::move(impl)) {}

RpcServer::~RpcServer() {
  impl_->server->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(300));
  impl_->poller->Stop();
}

void RpcServer::SetServing(bool serving) {
  grpc::HealthCheckServiceInterface& health = *impl_->server->GetHealthCheckService();
  health.SetServingStatus("", serving);
  for (const auto& [name, service] : impl_->services) health.SetServingStatus(name, serving);
}

RpcServer::Acceptor Unary(std::function<absl::StatusOr<rpc::Message>(const rpc::Message&)> answer) {
  return [answer = std::move(answer)](std::unique_ptr<rpc::Stream> accepted) {
    // The handlers own the stream, and whichever runs first lets go of it.
    const auto holder = std::make_shared<std::unique_ptr<rpc::Stream>>(std::move(accepted));
    const auto reply = [holder, answer](const rpc::Message& request) {
      const std::unique_ptr<rpc::Stream> stream = std::move(*holder);
      absl::StatusOr<rpc::Message> message = answer(request);
      const absl::Status status = message.status();
      if (status.ok()) stream->Send(*std::move(message));
      stream->Finish(status);
      return false;
    };
    const auto end = [holder](const absl::Status&) {
      std::exchange(*holder, nullptr)->Finish(Invalid("the call has no request"));
    };
    (*holder)->Start({.on_message = reply, .on_end = end});
  };
}

}  // namespace zerod::server
