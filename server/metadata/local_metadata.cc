#include "server/metadata/local_metadata.h"

#include "common/status.h"

namespace zerod::server {

absl::StatusOr<std::vector<v1::StoredJob>> LocalMetadata::ReadJobs() {
  ZEROD_ASSIGN_OR_RETURN(std::vector<v1::StoredJob> jobs, state_.ReadJobs());
  for (const v1::StoredJob& job : jobs) jobs_[job.name()] = job;
  return jobs;
}

absl::Status LocalMetadata::WriteJob(const v1::StoredJob& job) {
  v1::StoredJob& whole = jobs_[job.name()];
  Supersede(whole, job);
  if (IsNews(whole)) return Invalid("there is news of a job that has no record");
  return state_.WriteJob(whole);
}

absl::Status LocalMetadata::RemoveJob(const std::string& name) {
  jobs_.erase(name);
  return state_.RemoveJob(name);
}

}  // namespace zerod::server
