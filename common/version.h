// This release, and whether it can work with a peer's.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace zerod {

// What a client may need of a daemon. A release that adds to the protocol adds a name, so that an
// older daemon refuses the request rather than ignore a part of it. Each rule is a feature too.
std::vector<std::string> Features();

// Returns this release's version, such as "0.1.0".
const char* Version();

// Returns the text that --version prints.
std::string DescribeRelease(const std::string& program);

// Refuses a peer of another protocol version. `peer` and `self` are phrases like "the client".
absl::Status CheckProtocol(const std::string& peer, uint32_t its_protocol,
                           const std::string& its_version, const std::string& self);

}  // namespace zerod
