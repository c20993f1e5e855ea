// The client's side of a call.
#include <grpcpp/alarm.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <atomic>
#include <optional>

#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "common/protocol.h"
#include "common/rpc/call.h"
#include "common/rpc/connection.h"
#include "common/rpc/proof.h"
#include "common/security/local_daemon.h"
#include "common/security/tokens.h"
#include "common/status.h"
#include "zerod/v1/proof.pb.h"

namespace zerod::rpc {
namespace {

bool UsesTls(const Address& address, const Credentials& credentials) {
  return address.kind == Address::Kind::kTcp && !credentials.tls_ca.empty();
}

// Whether only the kernel can tell who answers.
bool NeedsUserCheck(const Address& address, const Credentials& credentials) {
  return credentials.token.empty() && !UsesTls(address, credentials) &&
         credentials.daemon_user != kAnyUser && IsLocal(address);
}

grpc::ChannelArguments Arguments() {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // a connection of its own
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  // Pings notice a host that vanished from a call that has no heartbeats.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 60'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetMaxReceiveMessageSize(kMaxControlMessageBytes);
  return arguments;
}

std::shared_ptr<grpc::Channel> Connect(const Address& address, const Credentials& credentials) {
  grpc::ChannelArguments arguments = Arguments();
  const bool is_tcp = address.kind == Address::Kind::kTcp;
  std::shared_ptr<grpc::ChannelCredentials> security = grpc::InsecureChannelCredentials();
  if (UsesTls(address, credentials)) {
    const Credentials current = credentials.Current();
    security = grpc::SslCredentials({current.tls_ca, current.tls_key, current.tls_cert});
    if (!credentials.tls_name.empty()) arguments.SetSslTargetNameOverride(credentials.tls_name);
  }
  return grpc::CreateCustomChannel((is_tcp ? "dns:///" : "") + address.ToString(), security,
                                   arguments);
}

class ClientCall final : public Call {
 public:
  ClientCall(std::shared_ptr<Poller> own_poller, const Address& address, const std::string& method,
             const Credentials& credentials)
      : Call(std::move(own_poller)),
        address_(address),
        method_("/" + method),
        credentials_(credentials) {
    const std::string& token = credentials.token;
    // The token is sent only over TLS, which identifies the server first and encrypts the call.
    if (!token.empty() && UsesTls(address, credentials)) {
      context_.AddMetadata(kAuthorization, kBearer + token);
    } else if (!token.empty()) {
      context_.AddMetadata(kNonce, nonce_ = NewToken());
    }
    if (!NeedsUserCheck(address, credentials)) Prepare(Connect(address, credentials));
  }

 private:
  // Every such callback keeps this call alive.
  using Ready = std::function<void(bool)>;

  void Prepare(const std::shared_ptr<grpc::Channel>& channel) {
    stream_ = stub_.emplace(channel).PrepareCall(&context_, method_, poller().queue());
  }

  void Begin(const Ready& ready) override {
    if (stream_) return StartCall(ready);
    // The polling thread is this call's own and has nothing else to do yet, so it may wait.
    poller().Run(
        [&](void* tag) { at_once_.Set(poller().queue(), gpr_inf_past(GPR_CLOCK_MONOTONIC), tag); },
        [this, ready](bool) { ConnectLocally(ready); });
  }

  // gRPC does not show a socket that it has connected itself, so it is given one.
  void ConnectLocally(const Ready& ready) {
    absl::StatusOr<Descriptor> socket = ConnectToLocalDaemon(address_, credentials_, is_cancelled_);
    failure_ = is_cancelled_ ? Unavailable("the call was cancelled") : socket.status();
    if (!failure_.ok()) return ready(false);
    Prepare(grpc::CreateCustomInsecureChannelFromFd(address_.ToString(), socket->Release(),
                                                    Arguments()));
    StartCall(ready);
  }

  void StartCall(const Ready& ready) {
    poller().Run([&](void* tag) { stream_->StartCall(tag); },
                 [this, ready](bool ok) {
                   ok && !nonce_.empty() ? ReadProof(&ClientCall::Prove, ready) : ready(ok);
                 });
  }

  // Passes the daemon's next message to `take`.
  void ReadProof(void (ClientCall::*take)(const v1::TokenProof&, const Ready&),
                 const Ready& ready) {
    poller().Run([&](void* tag) { Read(&proof_.buffer(), tag); },
                 [this, take, ready](bool ok) {
                   if (!ok) return ready(false);
                   v1::TokenProof message;
                   proof_.Parse(message).ok() ? (this->*take)(message, ready) : Distrust(ready);
                 });
  }

  void Prove(const v1::TokenProof& question, const Ready& ready) {
    v1::TokenProof answer;
    answer.set_address(ConnectedAddress());
    const auto challenge =
        Challenge::OfCall(method_, answer.address(), question.challenge(), nonce_);
    answer.set_proof(challenge.TrainersProof(credentials_.token));
    expected_proof_ = challenge.DaemonsProof(credentials_.token);
    proof_ = Message(answer);
    poller().Run([&](void* tag) { Write(proof_.buffer(), tag); },
                 [this, ready](bool) { ReadProof(&ClientCall::CheckDaemon, ready); });
  }

  void CheckDaemon(const v1::TokenProof& answer, const Ready& ready) {
    SameSecret(answer.proof(), expected_proof_) ? ready(true) : Distrust(ready);
  }

  void Distrust(const Ready& ready) {
    failure_ = absl::UnauthenticatedError(
        "what listens there does not know the token, so it was sent nothing");
    TryCancel();
    ready(false);
  }

  // A host's name may stand for several addresses, of which an attacker could hold one.
  std::string ConnectedAddress() const {
    if (address_.kind != Address::Kind::kTcp) return AddressInProof(address_);
    return absl::StrReplaceAll(context_.peer(),
                               {{"ipv4:", ""}, {"ipv6:", ""}, {"%5B", "["}, {"%5D", "]"}});
  }

  void Read(grpc::ByteBuffer* buffer, void* tag) override { stream_->Read(buffer, tag); }
  void Write(const grpc::ByteBuffer& buffer, void* tag) override { stream_->Write(buffer, tag); }
  void AwaitStatus(const std::function<void(absl::Status)>& report) override {
    if (!stream_) return report(failure_);
    poller().Run(
        [&](void* tag) { stream_->Finish(&result_, tag); },
        [this, report](bool) {
          if (!failure_.ok()) return report(failure_);
          // A daemon that stops cancels its calls. To callers, CANCELLED is the user's interrupt.
          const auto code = static_cast<absl::StatusCode>(result_.error_code());
          report({code == absl::StatusCode::kCancelled ? absl::StatusCode::kUnavailable : code,
                  result_.error_message()});
        });
  }
  void SendStatus(const grpc::Status& /*status*/, void* tag) override { stream_->WritesDone(tag); }
  void TryCancel() override {
    is_cancelled_ = true;
    context_.TryCancel();
  }

  const Address address_;
  const std::string method_;
  const Credentials credentials_;
  std::optional<grpc::GenericStub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  grpc::Status result_;
  absl::Status failure_;  // why this side gave the call up
  grpc::Alarm at_once_;
  std::atomic<bool> is_cancelled_ = false;
  // These serve the exchange of proofs, which takes place if there is a nonce.
  std::string nonce_;
  Message proof_;
  std::string expected_proof_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Stream>> Dial(const Address& address, const std::string& method,
                                             const Credentials& credentials) {
  ZEROD_RETURN_IF_ERROR(InitializeGrpc());
  auto poller = std::make_shared<Poller>(std::make_unique<grpc::CompletionQueue>(), 1);
  return std::make_unique<Stream>(
      std::make_shared<ClientCall>(poller, address, method, credentials), poller);
}

absl::StatusOr<Connection> Connection::Open(const Address& address, const Credentials& credentials,
                                            Headers headers) {
  ZEROD_RETURN_IF_ERROR(InitializeGrpc());
  return Connection(Connect(address, credentials), std::move(headers));
}

absl::Status Connection::Call(const std::string& method,
                              const google::protobuf::MessageLite& request,
                              google::protobuf::MessageLite& reply, absl::Duration timeout) const {
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  for (const auto& [name, value] : headers_) context.AddMetadata(name, value);
  const std::string path = "/" + method;
  grpc::CompletionQueue queue;
  const Message answer;
  grpc::Status status;
  const auto call = grpc::GenericStub(channel_).PrepareUnaryCall(&context, path,
                                                                 Message(request).buffer(), &queue);
  call->StartCall();
  call->Finish(&answer.buffer(), &status, &status);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
  queue.Shutdown();
  while (queue.Next(&tag, &ok)) {
  }
  if (status.ok()) return answer.Parse(reply);
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace zerod::rpc
