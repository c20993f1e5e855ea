// The credentials that a client or a daemon presents, and whom it trusts.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"

namespace zerod {

// As `daemon_user`, it turns the check of the daemon's user off.
inline constexpr char kAnyUser[] = "*";

// Any field may be empty. TLS is used over TCP if there is a `tls_ca`.
struct Credentials {
  // Returns what a connection that is made now uses.
  Credentials Current() const {
    if (!renewed) return *this;
    Credentials current = renewed();
    current.token = token;
    current.tls_name = tls_name;
    current.daemon_user = daemon_user;
    return current;
  }

  std::string token = {};
  // These three are PEM text. The last two are for daemons that ask for a client's certificate.
  std::string tls_ca = {};
  std::string tls_cert = {};
  std::string tls_key = {};
  // The name that every daemon's certificate must have, in place of the host of its address.
  std::string tls_name = {};
  // Without a token or TLS, a daemon at a local address must be this process's user's or root's, or
  // else this user's, by name or uid.
  std::string daemon_user = {};
  // If set, it gives the PEM texts that have replaced these. Any thread may call it.
  std::function<Credentials()> renewed = {};
};

// Like Credentials, with paths in place of the first four fields. The file's first token is used.
struct CredentialFiles {
  std::string token_file = {};
  std::string tls_ca = {};
  std::string tls_cert = {};
  std::string tls_key = {};
  std::string tls_name = {};
  std::string daemon_user = {};
};

// Each new connection reads the TLS files again, so a renewed certificate needs no restart. While
// they are unreadable or do not fit together, the last good ones serve.
absl::StatusOr<Credentials> ReadCredentials(const CredentialFiles& files);

}  // namespace zerod
