// Decides whom a daemon serves, and counts whom it turns away.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/security/tokens.h"

namespace zerod::server {

// Thread-safe. With tokens, they decide. Without, it serves the daemon's own user and root, or
// everyone if it is insecure, and all of them are admins.
class AccessControl {
 public:
  explicit AccessControl(std::optional<Tokens> tokens, bool is_insecure = false)
      : has_tokens_(tokens), is_insecure_(is_insecure), tokens_(std::move(tokens)) {}

  bool has_tokens() const { return has_tokens_; }
  bool is_insecure() const { return is_insecure_; }
  // Replaces the tokens, and ends the watched calls and lanes of those that are gone or changed.
  void Replace(Tokens tokens);
  // Calls `end` once the token of `caller` no longer holds, which may be now, unless `subject` has
  // expired by then. The subject is kept alive while `end` runs.
  void Watch(const Caller& caller, std::weak_ptr<void> subject, std::function<void()> end);

  // Every accepted connection must pass this check. One that fails it should be told WrongUser.
  bool ServesUserAt(int socket);
  static absl::Status WrongUser();

  // Admits a caller by a token that came over TLS, or that is empty. `peer` is for the log.
  absl::StatusOr<Caller> Admit(const std::string& token, const std::string& peer);
  // Admits a caller by its proof of a token, and sets `answer` to the daemon's own proof.
  absl::StatusOr<Caller> Admit(const Challenge& challenge, const std::string& proof,
                               const std::string& peer, std::string& answer);
  // Counts and logs a caller that has shown its token in the wrong way. `why` is for the caller.
  absl::Status RefuseToken(const std::string& what, const std::string& peer,
                           const std::string& why);

  void NoteTooManyConnections();
  uint64_t refused_users() const { return refused_users_; }
  uint64_t refused_tokens() const { return refused_tokens_; }
  uint64_t refused_connections() const { return refused_connections_; }

 private:
  struct Watched {
    void End() const {
      if (const std::shared_ptr<void> alive = subject.lock()) end();
    }

    Caller caller;
    std::weak_ptr<void> subject;
    std::function<void()> end;
  };

  absl::Status RefuseUnknown(bool showed_any, const std::string& peer);
  // Logs at most once a second, so that an attacker cannot fill the log.
  void Warn(const std::string& text);

  const bool has_tokens_;
  const bool is_insecure_;
  absl::Mutex mutex_;
  std::optional<Tokens> tokens_ ABSL_GUARDED_BY(mutex_);
  std::vector<Watched> watched_ ABSL_GUARDED_BY(mutex_);
  size_t sweep_size_ ABSL_GUARDED_BY(mutex_) = 0;  // the size at which expired entries go
  absl::Mutex log_mutex_ ABSL_ACQUIRED_AFTER(mutex_);
  absl::Time quiet_until_ ABSL_GUARDED_BY(log_mutex_);
  std::atomic<uint64_t> refused_users_ = 0;
  std::atomic<uint64_t> refused_tokens_ = 0;
  std::atomic<uint64_t> refused_connections_ = 0;
};

}  // namespace zerod::server
