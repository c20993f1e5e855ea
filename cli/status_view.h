// The cluster's status, for people and for programs.
#pragma once

#include <string>

#include "zerod/v1/admin.pb.h"

namespace zerod::cli {

std::string StatusTable(const v1::ClusterStatus& status);

// Formats the message's fields under their own names. Unlike protobuf's JSON, the result has every
// field, and 64-bit integers are numbers.
std::string StatusJson(const v1::ClusterStatus& status, bool one_line);

}  // namespace zerod::cli
