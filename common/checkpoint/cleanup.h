// Removes checkpoints that `keep` no longer asks for, and what interrupted saves have left. The
// caller must hold the directory's lock. Removal is best effort, and never touches a user's file.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/checkpoint/manifest.h"
#include "common/io/directory.h"

namespace zerod::checkpoint {

// Returns whether a save is still wanted. One that was stuck in hung storage may wake long after
// later ones were written, so it asks again between looking at a folder and changing it.
using IsWanted = absl::FunctionRef<bool()>;

// Returns the names of the folder's files, by the id of their save.
std::map<std::string, std::vector<std::string>> FilesBySave(const io::Directory& folder);

// Removes the files of the saves whose ids pass the test.
void RemoveFiles(const io::Directory& folder, absl::FunctionRef<bool(const std::string&)> of_save);

// Call this after `saved` was published under `tag`. A `keep` of 0 keeps all checkpoints. Returns
// the first error that may have left more than `keep` of them.
absl::Status CleanUp(const io::Directory& directory, const std::string& tag, const Summary& saved,
                     uint32_t keep, IsWanted is_wanted);

}  // namespace zerod::checkpoint
