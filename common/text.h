// Sizes and names as people read and type them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace zerod {

// Formats a size like "1.5 GiB".
std::string FormatBytes(uint64_t bytes);

// Formats progress like "1.5 GiB of 6.0 GiB (25%)".
std::string FormatProgress(uint64_t done_bytes, uint64_t total_bytes);

// Parses "64GiB", "1.5 GB", "512Mi" or "1048576". Units with an "i" are binary, others decimal.
absl::StatusOr<uint64_t> ParseBytes(const std::string& text);

// Returns the text with its control characters escaped, for logs and terminals.
std::string Printable(std::string_view text);

// Refuses a name that is empty, too long, or has control characters. `what` says what it names.
absl::Status CheckName(const std::string& what, const std::string& name);

// Returns sixteen random hexadecimal digits.
std::string RandomId();

}  // namespace zerod
