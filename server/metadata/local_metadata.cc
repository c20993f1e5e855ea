#include "server/metadata/local_metadata.h"

#include "common/status.h"

namespace zerod::server {

absl::StatusOr<StoreContents> LocalMetadata::Read() {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> files, state_.JobFiles());
  StoreContents contents;
  for (const std::string& file : files) {
    const absl::StatusOr<v1::StoredJob> job = state_.ReadJob(file);
    if (!job.ok()) {
      contents.damaged.push_back(
          {[file](const std::string& name) { return StateDirectory::JobFile(name) == file; },
           std::string(job.status().message())});
      continue;
    }
    contents.jobs.push_back(jobs_[job->name()] = *job);
  }
  return contents;
}

absl::Status LocalMetadata::WriteJob(const v1::StoredJob& job) {
  v1::StoredJob& whole = jobs_[job.name()];
  Supersede(whole, job);
  if (IsDelta(whole)) return Invalid("a delta has no record to apply to");
  return state_.WriteJob(whole);
}

absl::Status LocalMetadata::RemoveJob(const std::string& name) {
  jobs_.erase(name);
  return state_.RemoveJob(name);
}

}  // namespace zerod::server
