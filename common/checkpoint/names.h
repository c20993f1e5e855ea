// What a checkpoint's directories, files and keys are called. docs/checkpoint-format.md has the
// format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/access.h"
#include "common/layout.h"
#include "zerod/v1/snapshot.pb.h"

namespace zerod::checkpoint {

inline constexpr char kManifestName[] = "manifest.json";
inline constexpr char kLatestName[] = "latest";
inline constexpr char kDefaultTagPrefix[] = "global_step";

// The most that one key holds, and so what a reader needs in memory.
inline constexpr int64_t kMaxPieceBytes = int64_t{32} << 20;

// Returns the absolute path, with its links resolved as far as it exists.
absl::StatusOr<std::string> ResolveDirectory(const std::string& path);
// Refuses a path that is not absolute, or has "." or ".." in it.
absl::Status CheckDirectory(const std::string& path);
// Compares only the paths' text. Both must have passed CheckDirectory.
bool IsUnder(const std::string& path, const std::string& root);

// Refuses what is not one plain component of a path.
absl::Status CheckFileName(const std::string& what, const std::string& name);
absl::Status CheckTag(const std::string& tag);
absl::Status CheckDestination(const v1::Destination& destination);
std::string DefaultTag(uint64_t step);

// Returns what each of a part's files holds: the masters, and then each slot that the job has.
std::vector<std::string> FileSlots(const Layout& layout);

// The files of one save all have its id in their names.
std::string DataFileName(const std::string& slot, uint32_t part, const std::string& id);
std::string TemporaryFileName(const std::string& name, const std::string& id);
// Returns nothing for a file that no save made.
std::optional<std::string> SaveIdOf(const std::string& file_name);

// Returns a tensor's or module's name without the parts that torch.compile and activation
// checkpointing put into it. Models that differ only by such wrappers have the same names.
std::string WithoutWrappers(const std::string& name);

// Returns the tensor's name, followed by the box unless that is the whole tensor.
std::string PieceKey(const TensorLayout& tensor, const Box& box);

}  // namespace zerod::checkpoint
