#include "server/transport/doorkeeper.h"

#include "absl/time/clock.h"
#include "common/protocol.h"
#include "common/status.h"
#include "server/log.h"

namespace zerod::server {

void Doorkeeper::Replace(Tokens tokens) {
  absl::MutexLock lock(&mutex_);
  tokens_ = std::move(tokens);
}

absl::StatusOr<Caller> Doorkeeper::Admit(const std::string& token, const std::string& peer) {
  absl::MutexLock lock(&mutex_);
  if (!tokens_) return Caller();
  if (std::optional<Caller> holder = tokens_->Find(token)) return *std::move(holder);
  return Refuse(!token.empty(), peer);
}

absl::StatusOr<Caller> Doorkeeper::Admit(const Challenge& challenge, const std::string& proof,
                                         std::string& answer) {
  absl::MutexLock lock(&mutex_);
  if (!tokens_) return Caller();
  const std::optional<Tokens::Entry> prover =
      challenge.job_id.size() + challenge.trainers_nonce.size() <= kMaxNameBytes
          ? tokens_->FindProver(challenge, proof)
          : std::nullopt;
  if (!prover) return Refuse(!proof.empty(), "the shm socket");
  answer = challenge.DaemonsProof(prover->token);
  return prover->holder;
}

void Doorkeeper::NoteTooManyConnections() {
  ++refused_connections_;
  absl::MutexLock lock(&mutex_);
  Warn("refused a connection: there are as many as it may have");
}

absl::Status Doorkeeper::Refuse(bool showed_any, const std::string& peer) {
  ++refused_tokens_;
  Warn(absl::StrCat("refused ", showed_any ? "an unknown token" : "a call without a token",
                    " from ", peer));
  return absl::UnauthenticatedError(showed_any ? "it does not know this token"
                                               : "it needs a token; set ZEROD_TOKEN_FILE");
}

void Doorkeeper::Warn(const std::string& text) {
  const absl::Time now = absl::Now();
  if (now < quiet_until_) return;
  quiet_until_ = now + absl::Seconds(1);
  WriteLog(LogLevel::kWarning, text);
}

}  // namespace zerod::server
