#include "server/transport/rpc_server.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>
#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <deque>

#include "absl/strings/strip.h"
#include "common/os/host.h"
#include "common/protocol.h"
#include "common/rpc/call.h"
#include "common/status.h"
#include "common/text.h"
#include "server/transport/stream_listener.h"

namespace zerod::server {
namespace {

constexpr size_t kSideDoorConnections = 16;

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
  using Identify = std::function<absl::StatusOr<Caller>(const grpc::ServerContext&)>;

  void Add(const std::string& name, RpcServer::Acceptor accept) {
    const Method& method = methods_.emplace_back(Method{"/" + name, std::move(accept)});
    AddMethod(new grpc::internal::RpcServiceMethod(
        method.path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
    MarkMethodRaw(static_cast<int>(methods_.size()) - 1);
  }

  void Listen(const std::shared_ptr<rpc::Poller>& poller, const Identify& identify) {
    identify_ = identify;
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
          auto stream = std::make_unique<rpc::Stream>(call);
          const absl::StatusOr<Caller> caller = identify_(call->context);
          caller.ok() ? methods_[index].accept(std::move(stream), *caller)
                      : stream->Finish(caller.status());
        });
  }

  std::deque<Method> methods_;  // gRPC keeps pointers to the paths
  Identify identify_;
};

std::string TokenOf(const grpc::ServerContext& context) {
  const auto found = context.client_metadata().find(rpc::kAuthorization);
  if (found == context.client_metadata().end()) return "";
  return std::string(absl::StripPrefix({found->second.data(), found->second.size()}, rpc::kBearer));
}

bool IsOverTls(const grpc::ServerContext& context) {
  const std::shared_ptr<const grpc::AuthContext> security = context.auth_context();
  if (!security) return false;
  const auto kinds = security->FindPropertyValues(GRPC_TRANSPORT_SECURITY_TYPE_PROPERTY_NAME);
  return !kinds.empty() && kinds.front() == GRPC_SSL_TRANSPORT_SECURITY_TYPE;
}

std::shared_ptr<grpc::ServerCredentials> SecurityOf(const Credentials& tls) {
  if (tls.tls_cert.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      tls.tls_ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                         : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = tls.tls_ca;
  options.pem_key_cert_pairs.push_back({tls.tls_key, tls.tls_cert});
  return grpc::SslServerCredentials(options);
}

struct Entrance {
  // Once the server runs.
  void Open(Doorkeeper& doorkeeper) const {
    const auto hand_over = [to = acceptor.get()](int socket) {
      grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
      connection.fd = socket;
      to->HandleNewConnection(&connection);
    };
    listener->Start(max_connections,
                    {hand_over, [&doorkeeper] { doorkeeper.NoteTooManyConnections(); }});
  }

  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor;
  std::unique_ptr<StreamListener> listener;
  size_t max_connections = 0;
};

absl::StatusOr<Entrance> AddEntrance(grpc::ServerBuilder& builder, const Address& address,
                                     const Credentials& tls, size_t max_connections) {
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<StreamListener> listener, StreamListener::Bind(address));
  return Entrance{
      builder.experimental().AddExternalConnectionAcceptor(
          grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, SecurityOf(tls)),
      std::move(listener), max_connections};
}

void SetLimits(grpc::ServerBuilder& builder) {
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 10'000);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 20'000);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 16);
  builder.SetMaxReceiveMessageSize(kMaxControlMessageBytes);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(32));  // reflection takes one a call
}

}  // namespace

void TuneAllocator() {
  // gRPC allocates and frees its receive buffers frame by frame. Returning them to the kernel each
  // time halves its throughput.
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
  // Each arena would keep that much, beyond what --memory counts.
  mallopt(M_ARENA_MAX, 1);
}

struct RpcServer::Impl {
  std::shared_ptr<rpc::Poller> poller;
  std::map<std::string, RawService> services;
  std::unique_ptr<grpc::Server> server;
  std::optional<SideDoor> side_door;
  std::vector<Entrance> entrances;
};

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const Address& address,
                                                            const Credentials& tls,
                                                            size_t max_connections,
                                                            Doorkeeper& doorkeeper,
                                                            const Methods& methods) {
  ZEROD_RETURN_IF_ERROR(rpc::InitializeGrpc());
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  SetLimits(builder);
  auto impl = std::make_unique<Impl>();
  const bool uses_tls = address.kind == Address::Kind::kTcp && !tls.tls_cert.empty();
  ZEROD_ASSIGN_OR_RETURN(
      impl->entrances.emplace_back(),
      AddEntrance(builder, address, uses_tls ? tls : Credentials(), max_connections));
  Address bound = impl->entrances.front().listener->address();
  if (uses_tls) {
    SideDoor& door = impl->side_door.emplace();
    door.address = {Address::Kind::kUnixAbstract, "zerod-own-" + RandomId()};
    door.token = NewToken();
    ZEROD_ASSIGN_OR_RETURN(impl->entrances.emplace_back(),
                           AddEntrance(builder, door.address, {}, kSideDoorConnections));
  }
  for (const auto& [name, accept] : methods) {
    impl->services[name.substr(0, name.find('/'))].Add(name, accept);
  }
  for (auto& [name, service] : impl->services) builder.RegisterService(&service);
  std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  impl->server = builder.BuildAndStart();
  impl->poller =
      std::make_shared<rpc::Poller>(std::move(queue), std::clamp(UsableCpus() / 4, 2, 8));
  if (!impl->server) {
    impl->poller->Stop();
    return Unavailable("cannot listen on ", address.ToString());
  }
  const auto identify = [&doorkeeper, door = impl->side_door](
                            const grpc::ServerContext& context) -> absl::StatusOr<Caller> {
    if (!door || IsOverTls(context)) return doorkeeper.Admit(TokenOf(context), context.peer());
    if (SameSecret(TokenOf(context), door->token)) return Caller{"zerod"};
    return absl::UnauthenticatedError("this socket is for the daemon's own use");
  };
  for (auto& [name, service] : impl->services) service.Listen(impl->poller, identify);

  std::unique_ptr<RpcServer> server(new RpcServer(std::move(bound), std::move(impl)));
  server->SetServing(false);
  for (const Entrance& entrance : server->impl_->entrances) entrance.Open(doorkeeper);
  return server;
}

const std::optional<RpcServer::SideDoor>& RpcServer::side_door() const { return impl_->side_door; }

RpcServer::RpcServer(Address address, std::unique_ptr<Impl> impl)
    : address_(std::move(address)), impl_(std::move(impl)) {}

RpcServer::~RpcServer() {
  for (Entrance& entrance : impl_->entrances) entrance.listener.reset();
  impl_->server->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(300));
  impl_->poller->Stop();
}

void RpcServer::SetServing(bool serving) {
  grpc::HealthCheckServiceInterface& health = *impl_->server->GetHealthCheckService();
  health.SetServingStatus("", serving);
  for (const auto& [name, service] : impl_->services) health.SetServingStatus(name, serving);
}

RpcServer::Acceptor Unary(
    std::function<absl::StatusOr<rpc::Message>(const rpc::Message&, const Caller&)> answer) {
  return [answer = std::move(answer)](std::unique_ptr<rpc::Stream> accepted, const Caller& caller) {
    // The handlers own the stream, and whichever runs first lets go of it.
    const auto holder = std::make_shared<std::unique_ptr<rpc::Stream>>(std::move(accepted));
    const auto reply = [holder, answer, caller](const rpc::Message& request) {
      const std::unique_ptr<rpc::Stream> stream = std::move(*holder);
      absl::StatusOr<rpc::Message> message = answer(request, caller);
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
