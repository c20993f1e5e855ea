// A daemon's tokens and certificates, which it can read again while it runs.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/security/renewable.h"
#include "common/security/tokens.h"

namespace zerod::server {

// Thread-safe. The credentials that it returns follow every later ReloadCertificates.
class Secrets {
 public:
  static absl::StatusOr<Secrets> Read(const CredentialFiles& own, CredentialFiles etcd);

  // Returns the tokens as they were at the start, or nothing without a token file.
  const std::optional<Tokens>& first_tokens() const { return first_tokens_; }
  Credentials AsServer() const { return own_->Follow(); }
  Credentials AsClient() const;
  Credentials ForEtcd() const { return etcd_->Follow(); }

  // Fails unless the token that the daemon shows to others is still an admin's.
  absl::StatusOr<Tokens> ReadTokensAgain() const;
  // After an error, the daemon's own certificates or those for etcd are as they were.
  absl::Status ReloadCertificates() const;

  // Returns the earliest expiry in each file of certificates that is in use, by the file's flag.
  std::map<std::string, absl::Time> Expiries() const;

 private:
  std::string token_file_;
  std::optional<Tokens> first_tokens_;
  std::shared_ptr<RenewableCredentials> own_;
  std::shared_ptr<RenewableCredentials> etcd_;
};

}  // namespace zerod::server
