// Where the coordinator keeps its records of the jobs.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/metadata/records.h"

namespace zerod::server {

// A record that is there, but cannot be used.
struct DamagedRecord {
  // Tells whose record this is. A damaged file hides its job's name, but the name implies the file.
  std::function<bool(const std::string& job)> is_of;
  std::string why;
};

// The writes that a store has seen. One that was restored from a snapshot, or emptied, lacks some.
struct StoreHistory {
  bool Has(const v1::RecordOrigin& origin) const {
    const auto found = writes.find(origin.coordinator());
    return origin.coordinator() == present ||
           (found != writes.end() && found->second >= origin.writes());
  }

  std::string present;                     // the coordinator that has read this history
  std::map<std::string, uint64_t> writes;  // by earlier coordinator
};

struct StoreContents {
  std::vector<v1::StoredJob> jobs;  // full records, not deltas
  std::vector<DamagedRecord> damaged;
  std::optional<StoreHistory> history;  // only etcd keeps one
};

// One coordinator's access to the store, for one thread at a time. Call Read first.
//
// A change is durable when its call returns. After an error it may or may not have been made, and
// can be repeated; but ABORTED means that this coordinator is deposed, and can change nothing more.
class Metadata {
 public:
  virtual ~Metadata() = default;

  // A record that is damaged, or whose file cannot be read, is listed as damaged and left alone.
  // The call fails for a record that another candidate for coordinator may be able to read.
  virtual absl::StatusOr<StoreContents> Read() = 0;
  virtual absl::Status WriteJob(const v1::StoredJob& job) = 0;
  virtual absl::Status RemoveJob(const std::string& name) = 0;
  // Returns the origin of the last change that succeeded, if the store keeps a history.
  virtual v1::RecordOrigin origin() const { return {}; }
};

// A job's id begins with its cluster's id, which has this length.
inline constexpr size_t kClusterIdLength = 8;

// What a daemon needs to be the coordinator for a time.
struct Leadership {
  std::unique_ptr<Metadata> metadata;  // null if nothing outlives the coordinator
  std::string cluster_id;
  // These two are set only with etcd.
  uint64_t election = 0;
  std::set<std::string> registered = {};
};

}  // namespace zerod::server
