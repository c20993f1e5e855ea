// The daemon's command line.
#pragma once

#include <string>
#include <variant>

#include "server/daemon.h"

namespace zerod::server {

struct Flags {
  DaemonOptions daemon;
  std::string log_level = "info";
  std::string log_format = "text";
  std::optional<Address> metrics;
};

// Returns the flags, or an exit status once help, the version or an error has been printed.
std::variant<Flags, int> ParseFlags(int argc, char** argv);

}  // namespace zerod::server
