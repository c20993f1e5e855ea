#include "server/transport/token_admission.h"

#include <grpcpp/alarm.h>

#include <algorithm>
#include <chrono>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/rpc/proof.h"
#include "common/status.h"
#include "zerod/v1/proof.pb.h"

namespace zerod::server {
namespace {

constexpr std::chrono::seconds kProofTimeout(20);

std::string MetadataOf(const ServerCall& call, const char* key) {
  const auto found = call.context.client_metadata().find(key);
  if (found == call.context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

// The daemon's side of one exchange of proofs. Its pending operation keeps it alive.
class ProofExchange : public std::enable_shared_from_this<ProofExchange> {
 public:
  ProofExchange(AccessControl& access, std::vector<std::string> own_addresses,
                std::shared_ptr<ServerCall> call, OnAdmission done)
      : access_(access),
        own_addresses_(std::move(own_addresses)),
        call_(std::move(call)),
        done_(std::move(done)) {}

  void Start() {
    rpc::Poller& poller = call_->poller();
    poller.Run(
        [&](void* tag) {
          timeout_.Set(poller.queue(), std::chrono::system_clock::now() + kProofTimeout, tag);
        },
        [weak = std::weak_ptr(call_)](bool has_expired) {
          if (const auto call = weak.lock(); call && has_expired) call->Cancel();
        });
    v1::TokenProof question;
    question.set_challenge(nonce_);
    Send(question, &ProofExchange::AwaitProof);
  }

 private:
  using Step = void (ProofExchange::*)();

  std::function<void(bool)> Then(Step next) {
    return [self = shared_from_this(), next](bool ok) {
      ok ? (*self.*next)() : self->done_(Unavailable("the call ended before its token was proven"));
    };
  }

  void Send(const v1::TokenProof& message, Step next) {
    message_ = rpc::Message(message);
    call_->poller().Run([&](void* tag) { call_->Write(message_.buffer(), tag); }, Then(next));
  }

  void AwaitProof() {
    call_->poller().Run([&](void* tag) { call_->Read(&message_.buffer(), tag); },
                        Then(&ProofExchange::Answer));
  }

  void Answer() {
    v1::TokenProof answer;
    caller_ = Check(*answer.mutable_proof());
    caller_.ok() ? Send(answer, &ProofExchange::Report) : Report();
  }

  void Report() { done_(caller_); }

  absl::StatusOr<Caller> Check(std::string& own_proof) {
    v1::TokenProof claim;
    ZEROD_RETURN_IF_ERROR(message_.Parse(claim));
    const std::string peer = call_->context.peer();
    if (!access_.is_insecure() && std::ranges::count(own_addresses_, claim.address()) == 0) {
      return access_.RefuseToken(
          "a proof that was made for another address", peer,
          absl::StrCat("something has passed this call on, and without TLS a token counts only at "
                       "the daemon's own address; connect to ",
                       absl::StrJoin(own_addresses_, " or "), ", or use TLS"));
    }
    const auto challenge =
        Challenge::OfCall(call_->method, claim.address(), nonce_, MetadataOf(*call_, rpc::kNonce));
    return access_.Admit(challenge, claim.proof(), peer, own_proof);
  }

  AccessControl& access_;
  const std::vector<std::string> own_addresses_;
  const std::shared_ptr<ServerCall> call_;
  const OnAdmission done_;
  const std::string nonce_ = NewToken();
  grpc::Alarm timeout_;  // Its destructor cancels it.
  rpc::Message message_;
  absl::StatusOr<Caller> caller_;
};

}  // namespace

Admission AdmitByBearer(AccessControl& access) {
  return [&access](const std::shared_ptr<ServerCall>& call, const OnAdmission& done) {
    const std::string value = MetadataOf(*call, rpc::kAuthorization);
    done(access.Admit(std::string(absl::StripPrefix(value, rpc::kBearer)), call->context.peer()));
  };
}

Admission AdmitByProof(AccessControl& access, const std::vector<Address>& own_addresses) {
  std::vector<std::string> names(own_addresses.size());
  std::ranges::transform(own_addresses, names.begin(), rpc::AddressInProof);
  return [&access, names](const std::shared_ptr<ServerCall>& call, const OnAdmission& done) {
    const std::string peer = call->context.peer();
    if (!MetadataOf(*call, rpc::kAuthorization).empty()) {
      return done(access.RefuseToken(
          "a token that was sent in the clear", peer,
          "it accepts a bearer token only over TLS; use TLS, or a client of its own release"));
    }
    if (MetadataOf(*call, rpc::kNonce).empty()) return done(access.Admit("", peer));
    if (!access.has_tokens()) {
      return done(access.RefuseToken(
          "a token, since it has none,", peer,
          "it has no --token-file, so it cannot prove that it knows the token; give it one, or "
          "connect without a token"));
    }
    std::make_shared<ProofExchange>(access, names, call, done)->Start();
  };
}

}  // namespace zerod::server
