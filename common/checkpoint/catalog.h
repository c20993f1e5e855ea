// The checkpoints in a directory.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/checkpoint/manifest.h"
#include "common/io/directory.h"

namespace zerod::checkpoint {

struct Listing {
  std::string tag;
  absl::StatusOr<Summary> summary;
};

// Whether the error says that the files could not be read, and so nothing about what they hold.
inline bool IsReadFailure(const absl::Status& status) {
  return absl::IsInternal(status) || absl::IsPermissionDenied(status);
}

enum class IfUnreadable { kFail, kList };

// Lists every subdirectory that has a manifest, with the newest first and damaged ones last. By
// default, one that cannot be read is an error, since it may be the newest. One that this user may
// not enter is left out.
absl::StatusOr<std::vector<Listing>> ListCheckpoints(
    const io::Directory& directory, IfUnreadable if_unreadable = IfUnreadable::kFail);

// Returns the tag in `latest`, or NOT_FOUND if there is no such file.
absl::StatusOr<std::string> ReadLatest(const io::Directory& directory);

// The checkpoints that a user may mean by a directory and a tag, with the best guess first.
struct Candidates {
  std::vector<std::string> paths;
  // Why `latest` was needed but not followed. NOT_FOUND if there is no such file or directory.
  absl::Status latest;
  // Why the other checkpoints could not be listed after the one that `latest` names.
  absl::Status listing;
  // Why `latest` may not name the run that the user wants to resume.
  absl::Status ambiguity;
};

// With a tag, returns that checkpoint. Otherwise returns the directory itself, if it is a
// checkpoint; or else the one that `latest` names, and then the others, the newest first.
absl::StatusOr<Candidates> FindCandidates(const std::string& directory, const std::string& tag);

// Returns the run's checkpoints that are newer than the one with that tag, which its record may
// lack; then that one; and then the rest of the lineage's history. Each kind comes newest first.
absl::StatusOr<Candidates> FindInHistory(const std::string& directory, const std::string& tag,
                                         const v1::Lineage& lineage);

}  // namespace zerod::checkpoint
