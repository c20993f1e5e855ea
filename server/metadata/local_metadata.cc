#include "server/metadata/local_metadata.h"

#include "common/status.h"
#include "server/state/state_file.h"

namespace zerod::server {

absl::StatusOr<StoreContents> LocalMetadata::Read() {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> files, state_.FilesEndingIn(kJobSuffix));
  StoreContents contents;
  for (const std::string& file : files) {
    v1::StoredJob job;
    if (const absl::Status read = ReadStateFile(state_.directory(), file, job); !read.ok()) {
      contents.damaged.push_back(
          {[file](const std::string& name) { return StateDirectory::JobFile(name) == file; },
           std::string(read.message())});
      continue;
    }
    contents.jobs.push_back(jobs_[job.name()] = job);
  }
  return contents;
}

absl::Status LocalMetadata::WriteJob(const v1::StoredJob& job) {
  v1::StoredJob& whole = jobs_[job.name()];
  Supersede(whole, job);
  if (IsDelta(whole)) return Invalid("a delta has no record to apply to");
  return WriteStateFile(state_.directory(), StateDirectory::JobFile(whole.name()), whole);
}

absl::Status LocalMetadata::RemoveJob(const std::string& name) {
  jobs_.erase(name);
  return state_.Remove(StateDirectory::JobFile(name));
}

}  // namespace zerod::server
