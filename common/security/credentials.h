// Reading, checking and making credentials. No error quotes a secret.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "zerod/credentials.h"

namespace zerod {

absl::StatusOr<std::string> ReadSecretFile(const std::string& path);

absl::Status CheckClientCredentials(const Credentials& credentials);

// A token, and a certificate that is its own CA, for all the processes of one launch.
absl::StatusOr<Credentials> GenerateCredentials();

}  // namespace zerod
