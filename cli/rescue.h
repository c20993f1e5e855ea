// Saves a job straight from its daemons, for when no coordinator can act.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "zerod/checkpoint.h"

namespace zerod::cli {

// This process writes the files, and returns the checkpoint's path. It fails with NOT_FOUND if none
// of the daemons at the reader's address has a record of the job's steps.
absl::StatusOr<std::string> SaveFromDaemons(const ReaderOptions& reader,
                                            const SaveOptions& options);

}  // namespace zerod::cli
