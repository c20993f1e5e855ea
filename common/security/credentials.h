// Reading, checking and making credentials. No error quotes a secret.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "zerod/credentials.h"

namespace zerod {

// Refuses a file that every user of the host can read or write.
absl::StatusOr<std::string> ReadSecretFile(const std::string& path);

// Reads and checks all but the token file, once.
absl::StatusOr<Credentials> ReadTlsFiles(const CredentialFiles& files);

// Returns when the first of the certificates in `pem` expires, if it has any.
std::optional<absl::Time> EarliestExpiry(const std::string& pem);

absl::Status CheckClientCredentials(const Credentials& credentials);

// Makes a token, and a certificate that is its own CA, for all the processes of one launch.
absl::StatusOr<Credentials> GenerateCredentials();

}  // namespace zerod
