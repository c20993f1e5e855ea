// What a client or a daemon shows, and whom it trusts.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace zerod {

// Any may be empty. TLS is used over TCP if there is a `tls_ca`.
struct Credentials {
  std::string token = {};
  // These three are PEM text. The last two are for daemons that ask for a client's certificate.
  std::string tls_ca = {};
  std::string tls_cert = {};
  std::string tls_key = {};
  // The name that every daemon's certificate must have, in place of the host of its address.
  std::string tls_name = {};
};

// The same, with paths in place of the first four. The token is the file's first.
struct CredentialFiles {
  std::string token_file = {};
  std::string tls_ca = {};
  std::string tls_cert = {};
  std::string tls_key = {};
  std::string tls_name = {};
};

absl::StatusOr<Credentials> ReadCredentials(const CredentialFiles& files);

}  // namespace zerod
