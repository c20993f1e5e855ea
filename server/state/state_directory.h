// A daemon's state directory: its id, the shards that it saved as it stopped and, if it is the
// coordinator, its records of the jobs.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/directory.h"

namespace zerod::server {

inline constexpr char kJobSuffix[] = ".job";
inline constexpr char kShardSuffix[] = ".shard";

// Any thread may use it, but only one at a time for a given job.
class StateDirectory {
 public:
  // Creates the directory if need be. Fails while another daemon has it open.
  static absl::StatusOr<std::unique_ptr<StateDirectory>> Open(const std::string& path);

  // Inspect examines a directory that this process has not opened, and changes nothing.
  enum class Use { kHoldsShards, kHoldsNothing, kOther };
  static Use Inspect(const io::Directory& directory);

  const std::string& daemon_id() const { return daemon_id_; }
  const io::Directory& directory() const { return directory_; }

  absl::StatusOr<std::vector<std::string>> FilesEndingIn(const std::string& suffix) const;
  // Removes the file durably, if it exists.
  absl::Status Remove(const std::string& file) const;

  // These return the names of the files of a job's record and of its shard.
  static std::string JobFile(const std::string& name);
  static std::string ShardFile(const std::string& job_id);
  // Returns the hash of the job's id, which is all that the name of its shard's file tells.
  static uint64_t JobHashOf(const std::string& shard_file);
  // Renames a damaged file, replacing the last one that was set aside, and returns its new path.
  absl::StatusOr<std::string> SetAsideDamaged(const std::string& shard_file) const;

 private:
  StateDirectory(io::Directory directory, io::File lock)
      : directory_(std::move(directory)), lock_(std::move(lock)) {}

  const io::Directory directory_;
  const io::File lock_;
  std::string daemon_id_;
};

}  // namespace zerod::server
