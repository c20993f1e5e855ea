// What a daemon needs to be the coordinator for a time.
#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>

#include "server/metadata/metadata.h"

namespace zerod::server {

// How many characters of a job's id tell its cluster.
inline constexpr size_t kClusterIdLength = 8;

struct Leadership {
  std::unique_ptr<Metadata> metadata;  // null if nothing outlives the coordinator
  std::string cluster_id;
  // Both only with etcd.
  uint64_t election = 0;
  std::set<std::string> registered = {};
};

}  // namespace zerod::server
