#include "server/transport/rpc_server.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>

#include "common/os/host.h"
#include "common/os/peer_user.h"
#include "common/status.h"
#include "common/text.h"
#include "server/transport/grpc_server.h"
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

RpcServer::RpcServer(AccessControl& access, Methods methods)
    : access_(access), methods_(std::move(methods)) {}

RpcServer::~RpcServer() = default;

absl::Status RpcServer::OpenOwnSocket() {
  ZEROD_ASSIGN_OR_RETURN(for_itself_,
                         GrpcServer::Start({.admission = Always(Caller{"zerod"})}, methods_));
  ZEROD_ASSIGN_OR_RETURN(own_socket_,
                         Listener::Bind({Address::Kind::kUnixAbstract, "zerod-own-" + RandomId()}));
  own_socket_->Start({[this](Descriptor socket) {
    const absl::StatusOr<ucred> peer = UnixPeer(socket.get());
    if (peer.ok() && peer->pid == getpid()) for_itself_->Serve(std::move(socket));
  }});
  return absl::OkStatus();
}

void RpcServer::Route(Descriptor socket) {
  if (access_.ServesUserAt(socket.get())) {
    if (!for_clients_->Serve(std::move(socket))) access_.NoteTooManyConnections();
    return;
  }
  absl::MutexLock lock(&mutex_);
  if (!for_other_users_) {
    for_other_users_ =
        GrpcServer::Start({tls_, Always(AccessControl::WrongUser())}, methods_).value_or(nullptr);
    if (!for_other_users_) return;
    for_other_users_->SetServing(is_serving_);
  }
  for_other_users_->Serve(std::move(socket));
}

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const Address& address,
                                                            const Credentials& tls,
                                                            size_t max_connections,
                                                            AccessControl& access,
                                                            const Methods& methods) {
  std::unique_ptr<RpcServer> self(new RpcServer(access, methods));
  ZEROD_ASSIGN_OR_RETURN(self->listener_, Listener::Bind(address));
  const bool uses_tls = address.kind == Address::Kind::kTcp && !tls.tls_cert.empty();
  if (uses_tls) {
    self->tls_ = tls;
    ZEROD_RETURN_IF_ERROR(self->OpenOwnSocket());
  }
  const GrpcServer::Options options{
      self->tls_,
      WhileTokenHolds(access, uses_tls ? AdmitByBearer(access)
                                       : AdmitByProof(access, self->listener_->SocketAddresses())),
      max_connections, std::clamp(UsableCpus() / 4, 2, 8)};
  ZEROD_ASSIGN_OR_RETURN(self->for_clients_, GrpcServer::Start(options, methods));
  self->listener_->Start({std::bind_front(&RpcServer::Route, self.get())});
  return self;
}

void RpcServer::SetServing(bool serving) {
  absl::MutexLock lock(&mutex_);
  is_serving_ = serving;
  for_clients_->SetServing(serving);
  if (for_other_users_) for_other_users_->SetServing(serving);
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
