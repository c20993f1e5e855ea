#include "server/secrets.h"

#include "common/security/credentials.h"
#include "common/status.h"

namespace zerod::server {
namespace {

absl::StatusOr<Tokens> ReadTokens(const std::string& path) {
  ZEROD_ASSIGN_OR_RETURN(Tokens tokens, Tokens::Read(path));
  ZEROD_RETURN_IF_ERROR(Annotate(tokens.CheckFirstIsAdmin(), path));
  return tokens;
}

}  // namespace

absl::StatusOr<Secrets> Secrets::Read(const CredentialFiles& own, CredentialFiles etcd) {
  etcd.daemon_user = std::string(kAnyUser);  // etcd runs as a user of its own.
  Secrets secrets;
  ZEROD_ASSIGN_OR_RETURN(secrets.own_, RenewableCredentials::Read(own));
  auto for_etcd = RenewableCredentials::Read(std::move(etcd));
  ZEROD_RETURN_IF_ERROR(Annotate(for_etcd.status(), "for etcd"));
  secrets.etcd_ = *std::move(for_etcd);
  if (own.token_file.empty()) return secrets;
  secrets.token_file_ = own.token_file;
  ZEROD_ASSIGN_OR_RETURN(secrets.first_tokens_, ReadTokens(own.token_file));
  return secrets;
}

Credentials Secrets::AsClient() const {
  const auto current = [own = own_] {
    Credentials credentials = own->Current();
    // Without a CA, a daemon trusts the certificates in its own file.
    if (credentials.tls_ca.empty()) credentials.tls_ca = credentials.tls_cert;
    return credentials;
  };
  Credentials credentials = current();
  credentials.renewed = current;
  if (first_tokens_) credentials.token = first_tokens_->first();
  return credentials;
}

absl::StatusOr<Tokens> Secrets::ReadTokensAgain() const {
  ZEROD_ASSIGN_OR_RETURN(Tokens tokens, ReadTokens(token_file_));
  const std::optional<Caller> self = tokens.Find(first_tokens_->first());
  if (self && self->is_admin) return tokens;
  return Refused("the token that this daemon started with must stay an admin's until it restarts");
}

absl::Status Secrets::ReloadCertificates() const {
  absl::Status status = own_->Reload();
  status.Update(Annotate(etcd_->Reload(), "for etcd"));
  return status;
}

std::map<std::string, absl::Time> Secrets::Expiries() const {
  const Credentials own = own_->Current();
  const Credentials etcd = etcd_->Current();
  std::map<std::string, absl::Time> expiries;
  for (const auto& [flag, pem] :
       {std::pair{"tls-cert", &own.tls_cert}, std::pair{"tls-ca", &own.tls_ca},
        std::pair{"etcd-cert", &etcd.tls_cert}, std::pair{"etcd-ca", &etcd.tls_ca}}) {
    if (const std::optional<absl::Time> expiry = EarliestExpiry(*pem)) expiries[flag] = *expiry;
  }
  return expiries;
}

}  // namespace zerod::server
