// Where the coordinator keeps its records of the jobs.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "zerod/v1/state.pb.h"

namespace zerod::server {

// One coordinator's access, for one thread at a time. ReadJobs comes first.
//
// A change is durable when it returns. After an error it may or may not have been made, and can be
// repeated; but ABORTED means that this coordinator is deposed, and can change nothing any more.
class Metadata {
 public:
  virtual ~Metadata() = default;

  // Each is whole, and none only news.
  virtual absl::StatusOr<std::vector<v1::StoredJob>> ReadJobs() = 0;
  virtual absl::Status WriteJob(const v1::StoredJob& job) = 0;
  virtual absl::Status RemoveJob(const std::string& name) = 0;
};

// As in StoredJob.Parked.
inline bool IsNews(const v1::StoredJob& job) {
  return job.has_parked() && !job.parked().has_spec();
}

// Makes `record` the one record that says what it and the `newer` one say together.
inline void Supersede(v1::StoredJob& record, v1::StoredJob newer) {
  if (IsNews(newer) && record.parked().has_spec()) {
    v1::StoredJob::Parked& base = *record.mutable_parked();
    newer.mutable_parked()->mutable_spec()->Swap(base.mutable_spec());
    newer.mutable_parked()->mutable_placement()->Swap(base.mutable_placement());
    newer.mutable_parked()->mutable_shards()->Swap(base.mutable_shards());
  }
  record = std::move(newer);
}

}  // namespace zerod::server
