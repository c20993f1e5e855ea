// Knows a daemon's tokens, and counts whom it turns away.
#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/security/tokens.h"

namespace zerod::server {

// Thread-safe.
class Doorkeeper {
 public:
  // Without tokens, everyone is an admin.
  explicit Doorkeeper(std::optional<Tokens> tokens)
      : has_tokens_(tokens), tokens_(std::move(tokens)) {}

  bool has_tokens() const { return has_tokens_; }
  // For calls and lanes that begin from now on.
  void Replace(Tokens tokens);

  // `peer` is for the log.
  absl::StatusOr<Caller> Admit(const std::string& token, const std::string& peer);
  // For a shm lane. Sets `answer` to the daemon's own proof.
  absl::StatusOr<Caller> Admit(const Challenge& challenge, const std::string& proof,
                               std::string& answer);

  void NoteTooManyConnections();
  uint64_t refused_tokens() const { return refused_tokens_; }
  uint64_t refused_connections() const { return refused_connections_; }

 private:
  absl::Status Refuse(bool showed_any, const std::string& peer)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // At most once a second, so that a stranger cannot fill the log.
  void Warn(const std::string& text) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const bool has_tokens_;
  absl::Mutex mutex_;
  std::optional<Tokens> tokens_ ABSL_GUARDED_BY(mutex_);
  absl::Time quiet_until_ ABSL_GUARDED_BY(mutex_);
  std::atomic<uint64_t> refused_tokens_ = 0;
  std::atomic<uint64_t> refused_connections_ = 0;
};

}  // namespace zerod::server
