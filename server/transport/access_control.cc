#include "server/transport/access_control.h"

#include <poll.h>
#include <unistd.h>

#include "absl/time/clock.h"
#include "common/os/peer_user.h"
#include "common/status.h"
#include "server/log.h"

namespace zerod::server {

void AccessControl::Replace(Tokens tokens) {
  std::vector<Watched> revoked;
  {
    absl::MutexLock lock(&mutex_);
    for (Watched& each : std::exchange(watched_, {})) {
      (tokens.Honours(each.caller) ? watched_ : revoked).push_back(std::move(each));
    }
    tokens_ = std::move(tokens);
  }
  for (const Watched& each : revoked) each.End();
}

void AccessControl::Watch(const Caller& caller, std::weak_ptr<void> subject,
                          std::function<void()> end) {
  Watched watched{caller, std::move(subject), std::move(end)};
  {
    absl::MutexLock lock(&mutex_);
    if (!tokens_) return;
    if (watched_.size() >= sweep_size_) {
      std::erase_if(watched_, [](const Watched& each) { return each.subject.expired(); });
      sweep_size_ = 2 * watched_.size();
    }
    if (tokens_->Honours(caller)) return watched_.push_back(std::move(watched));
  }
  watched.End();
}

bool AccessControl::ServesUserAt(int socket) {
  if (has_tokens_ || is_insecure_) return true;
  const absl::StatusOr<uid_t> user = PeerUser(socket);
  if (user.ok() && (*user == 0 || *user == geteuid())) return true;
  // A probe of the port closes its socket at once, and is no caller.
  if (pollfd end{.fd = socket, .events = POLLRDHUP}; !user.ok() && poll(&end, 1, 0) > 0) {
    return false;
  }
  ++refused_users_;
  Warn(user.ok() ? absl::StrCat("refused a connection of uid ", *user)
                 : absl::StrCat("refused a connection whose user the kernel does not tell: ",
                                user.status().message()));
  return false;
}

absl::Status AccessControl::WrongUser() {
  return Fail(absl::StatusCode::kUnauthenticated, "it serves only its own user (uid ", geteuid(),
              ") and root; start a daemon of your own at another address, or ask that user to "
              "start it with --token-file and give you a token");
}

absl::StatusOr<Caller> AccessControl::Admit(const std::string& token, const std::string& peer) {
  absl::MutexLock lock(&mutex_);
  if (!tokens_) return Caller();
  if (std::optional<Caller> holder = tokens_->Find(token)) return *std::move(holder);
  return RefuseUnknown(!token.empty(), peer);
}

absl::StatusOr<Caller> AccessControl::Admit(const Challenge& challenge, const std::string& proof,
                                            const std::string& peer, std::string& answer) {
  absl::MutexLock lock(&mutex_);
  if (!tokens_) return Caller();
  const std::optional<Tokens::Entry> prover = tokens_->FindProver(challenge, proof);
  if (!prover) return RefuseUnknown(!proof.empty(), peer);
  answer = challenge.DaemonsProof(prover->token);
  return prover->holder;
}

absl::Status AccessControl::RefuseToken(const std::string& what, const std::string& peer,
                                        const std::string& why) {
  ++refused_tokens_;
  Warn(absl::StrCat("refused ", what, " from ", peer));
  return absl::UnauthenticatedError(why);
}

void AccessControl::NoteTooManyConnections() {
  ++refused_connections_;
  Warn("refused a connection: there are as many as it may have");
}

absl::Status AccessControl::RefuseUnknown(bool showed_any, const std::string& peer) {
  if (showed_any) return RefuseToken("an unknown token", peer, "it does not know this token");
  return RefuseToken("a call without a token", peer, "it needs a token; set ZEROD_TOKEN_FILE");
}

void AccessControl::Warn(const std::string& text) {
  absl::MutexLock lock(&log_mutex_);
  const absl::Time now = absl::Now();
  if (now < quiet_until_) return;
  quiet_until_ = now + absl::Seconds(1);
  WriteLog(LogLevel::kWarning, text);
}

}  // namespace zerod::server
