// What a daemon needs to be the coordinator for a time.
#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>

#include "server/metadata/metadata.h"

namespace zerod::server {

// A job's id begins with its cluster's id, which has this length.
inline constexpr size_t kClusterIdLength = 8;

struct Leadership {
  std::unique_ptr<Metadata> metadata;  // null if nothing outlives the coordinator
  std::string cluster_id;
  // These two are set only with etcd.
  uint64_t election = 0;
  std::set<std::string> registered = {};
};

}  // namespace zerod::server
