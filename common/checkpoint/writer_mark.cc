#include "common/checkpoint/writer_mark.h"

#include <sys/stat.h>

#include "absl/strings/str_format.h"
#include "common/checkpoint/names.h"
#include "common/hash.h"
#include "common/os/host.h"
#include "common/status.h"

namespace zerod::checkpoint {
namespace {

constexpr char kPrefix[] = "writer-";

bool IsMark(const std::string& name) { return name.starts_with(kPrefix) && name.ends_with(".tmp"); }

// Returns the name of a mark that has been locked. Processes that compute the same name have the
// same file of the same kernel open, so they see each other's locks on any file system.
std::optional<std::string> LockedName(const io::File& file, const std::string& id) {
  const std::string boot = BootId();
  struct stat info {};
  if (boot.empty() || fstat(file.fd(), &info) != 0) return std::nullopt;
  const std::string identity = absl::StrCat(boot, " ", info.st_dev, " ", info.st_ino);
  return TemporaryFileName(
      absl::StrFormat("%s%016x", kPrefix, Hash(identity.data(), identity.size())), id);
}

}  // namespace

absl::StatusOr<WriterMark> CreateWriterMark(const io::Directory& folder, uint32_t part,
                                            const std::string& id) {
  const std::string name = TemporaryFileName(absl::StrFormat("%s%05d", kPrefix, part), id);
  ZEROD_ASSIGN_OR_RETURN(io::File file, folder.CreateFile(name));
  const bool is_locked = file.TryLock(io::File::LockMode::kExclusive).value_or(false);
  if (const std::optional<std::string> locked = LockedName(file, id); is_locked && locked) {
    ZEROD_RETURN_IF_ERROR(folder.Rename(name, *locked));
  }
  return WriterMark(std::move(file));
}

Writers ExamineWriters(const io::Directory& folder, const std::string& id,
                       std::span<const std::string> names) {
  Writers writers = Writers::kUnmarked;
  for (const std::string& name : names) {
    if (!IsMark(name)) continue;
    const absl::StatusOr<io::File> file = folder.OpenFile(name);
    const absl::StatusOr<bool> is_free =
        file.ok() ? file->TryLock(io::File::LockMode::kShared) : file.status();
    if (is_free.ok() && !*is_free) return Writers::kRunning;
    const bool has_ended = is_free.ok() && LockedName(*file, id) == name;
    writers = has_ended && writers != Writers::kUnknown ? Writers::kEnded : Writers::kUnknown;
  }
  return writers;
}

void RemoveMarks(const io::Directory& folder, std::span<const std::string> names) {
  for (const std::string& name : names) {
    if (IsMark(name)) folder.Remove(name).IgnoreError();
  }
}

}  // namespace zerod::checkpoint
