// Where a daemon listens.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace zerod {

inline constexpr char kDefaultAddress[] = "127.0.0.1:7460";

struct Address {
  enum class Kind { kTcp, kUnixPath, kUnixAbstract };

  // Parses HOST:PORT, [IPV6]:PORT, unix:PATH or unix-abstract:NAME.
  static absl::StatusOr<Address> Parse(const std::string& text);
  // Parses addresses that are separated by commas.
  static absl::StatusOr<std::vector<Address>> ParseList(const std::string& text);

  std::string ToString() const;

  Kind kind = Kind::kTcp;
  std::string name;  // the host, without brackets; or the socket's path or name
  int port = 0;
};

}  // namespace zerod
