// The empty file that each writer of a save keeps locked beside its data, until the save has ended.
// It tells an interrupted save from one that is under way, and from a checkpoint that somebody is
// copying, whose manifest has yet to arrive.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/io/directory.h"

namespace zerod::checkpoint {

// Holds the lock until it is reset. The file stays until the save is published or discarded. Reset
// the mark before that, since NFS keeps an open file under another name when it is removed.
using WriterMark = std::optional<io::File>;

// Call this before the part's other files are created.
absl::StatusOr<WriterMark> CreateWriterMark(const io::Directory& folder, uint32_t part,
                                            const std::string& id);

enum class Writers {
  kUnmarked,
  kRunning,
  kEnded,
  // Some were on another host or mount, whose locks may not be seen here, or they had no lock.
  kUnknown,
};

// `names` are those of the folder's files that belong to the save `id`.
Writers ExamineWriters(const io::Directory& folder, const std::string& id,
                       std::span<const std::string> names);

// Removes the marks among `names`, and ignores errors.
void RemoveMarks(const io::Directory& folder, std::span<const std::string> names);

}  // namespace zerod::checkpoint
