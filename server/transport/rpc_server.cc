#include "server/transport/rpc_server.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>

#include "common/os/host.h"
#include "common/os/peer_user.h"
#include "common/status.h"
#include "common/text.h"
#include "server/transport/grpc_server.h"
#include "server/transport/listener.h"
#include "server/transport/token_admission.h"

namespace zerod::server {
namespace {

// Gives every call the same answer.
Admission Always(absl::StatusOr<Caller> answer) {
  return [answer = std::move(answer)](const std::shared_ptr<ServerCall>&, const OnAdmission& done) {
    done(answer);
  };
}

// The calls that `admit` lets in last only as long as their tokens do.
Admission WhileTokenHolds(AccessControl& access, Admission admit) {
  return [&access, admit = std::move(admit)](const std::shared_ptr<ServerCall>& call,
                                             const OnAdmission& done) {
    admit(call, [&access, call, done](const absl::StatusOr<Caller>& caller) {
      if (caller.ok()) access.Watch(*caller, call, [&call = *call] { call.Cancel(); });
      done(caller);
    });
  };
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

// gRPC does not tell a call which socket it came by. So each kind of connection gets a server of
// its own, which also keeps one kind from using up the connections of another.
struct RpcServer::Impl {
  Impl(AccessControl& its_access, Methods its_methods)
      : access(its_access), methods(std::move(its_methods)) {}

  absl::Status OpenOwnSocket();
  void Route(Descriptor socket);
  // Returns null if it cannot be started.
  GrpcServer* ServerForOtherUsers();

  AccessControl& access;
  const Methods methods;
  Credentials tls;
  std::unique_ptr<GrpcServer> for_clients;
  std::unique_ptr<GrpcServer> for_itself;
  absl::Mutex mutex;
  // It only tells other users why they are refused, and starts when the first one comes.
  std::unique_ptr<GrpcServer> for_other_users ABSL_GUARDED_BY(mutex);
  bool is_serving ABSL_GUARDED_BY(mutex) = false;
  // These stop before the servers do.
  std::unique_ptr<Listener> listener;
  std::unique_ptr<Listener> own_socket;
};

absl::Status RpcServer::Impl::OpenOwnSocket() {
  ZEROD_ASSIGN_OR_RETURN(for_itself,
                         GrpcServer::Start({.admission = Always(Caller{"zerod"})}, methods));
  ZEROD_ASSIGN_OR_RETURN(own_socket,
                         Listener::Bind({Address::Kind::kUnixAbstract, "zerod-own-" + RandomId()}));
  own_socket->Start({[this](Descriptor socket) {
    const absl::StatusOr<ucred> peer = UnixPeer(socket.get());
    if (peer.ok() && peer->pid == getpid()) for_itself->Serve(std::move(socket));
  }});
  return absl::OkStatus();
}

void RpcServer::Impl::Route(Descriptor socket) {
  if (access.ServesUserAt(socket.get())) {
    if (!for_clients->Serve(std::move(socket))) access.NoteTooManyConnections();
  } else if (GrpcServer* const server = ServerForOtherUsers()) {
    server->Serve(std::move(socket));
  }
}

GrpcServer* RpcServer::Impl::ServerForOtherUsers() {
  absl::MutexLock lock(&mutex);
  if (!for_other_users) {
    for_other_users =
        GrpcServer::Start({tls, Always(AccessControl::WrongUser())}, methods).value_or(nullptr);
    if (for_other_users) for_other_users->SetServing(is_serving);
  }
  return for_other_users.get();
}

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const Address& address,
                                                            const Credentials& tls,
                                                            size_t max_connections,
                                                            AccessControl& access,
                                                            const Methods& methods) {
  auto impl = std::make_unique<Impl>(access, methods);
  ZEROD_ASSIGN_OR_RETURN(impl->listener, Listener::Bind(address));
  const bool uses_tls = address.kind == Address::Kind::kTcp && !tls.tls_cert.empty();
  if (uses_tls) {
    impl->tls = tls;
    ZEROD_RETURN_IF_ERROR(impl->OpenOwnSocket());
  }
  const GrpcServer::Options options{
      impl->tls,
      WhileTokenHolds(access, uses_tls ? AdmitByBearer(access)
                                       : AdmitByProof(access, impl->listener->SocketAddresses())),
      max_connections, std::clamp(UsableCpus() / 4, 2, 8)};
  ZEROD_ASSIGN_OR_RETURN(impl->for_clients, GrpcServer::Start(options, methods));
  impl->listener->Start({std::bind_front(&Impl::Route, impl.get())});
  return std::unique_ptr<RpcServer>(new RpcServer(std::move(impl)));
}

RpcServer::RpcServer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

RpcServer::~RpcServer() = default;

const Address& RpcServer::address() const { return impl_->listener->address(); }

const Address* RpcServer::own_socket() const {
  return impl_->own_socket ? &impl_->own_socket->address() : nullptr;
}

void RpcServer::SetServing(bool serving) {
  absl::MutexLock lock(&impl_->mutex);
  impl_->is_serving = serving;
  impl_->for_clients->SetServing(serving);
  if (impl_->for_other_users) impl_->for_other_users->SetServing(serving);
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
