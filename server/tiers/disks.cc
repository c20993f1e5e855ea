#include "server/tiers/disks.h"

#include <linux/magic.h>
#include <sys/file.h>
#include <sys/vfs.h>

#include "common/text.h"
#include "server/log.h"
#include "server/tiers/uring_queue.h"

namespace zerod::server {
namespace {

constexpr char kPrefix[] = "zerod-";
constexpr char kSuffix[] = ".state";
constexpr int kThreadsForEachDisk = 16;

// A file is locked for as long as its daemon lives.
void RemoveOrphans(const io::Directory& directory) {
  for (const std::string& name : directory.List().value_or(std::vector<std::string>())) {
    if (!name.starts_with(kPrefix) || !name.ends_with(kSuffix)) continue;
    const absl::StatusOr<io::File> file = directory.OpenFile(name);
    if (file.ok() && flock(file->fd(), LOCK_SH | LOCK_NB) == 0 && directory.Remove(name).ok()) {
      Log(LogLevel::kInfo, "removed ", file->path(), ", which a dead daemon had left");
    }
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Disks>> Disks::Open(const std::vector<std::string>& paths,
                                                   std::unique_ptr<io::Queue> queue) {
  std::unique_ptr<Disks> disks(new Disks());
  for (const std::string& path : paths) {
    ZEROD_ASSIGN_OR_RETURN(io::Directory directory,
                           io::Directory::Open(path, io::Directory::IfMissing::kCreate));
    disks->directories_.push_back(std::move(directory));
  }
  for (size_t disk = 0; disk < paths.size(); ++disk) {
    ZEROD_ASSIGN_OR_RETURN(const auto probe, disks->CreateFile(disk, io::kAlignmentBytes));
    if (struct statfs info{};
        fstatfs(probe->file().fd(), &info) == 0 && info.f_type == TMPFS_MAGIC) {
      Log(LogLevel::kWarning, paths[disk], " is in memory (tmpfs), which --memory does not count");
    } else if (!io::TryDirect(probe->file().fd())) {
      Log(LogLevel::kWarning, paths[disk], " refuses O_DIRECT, so it goes through the page cache");
    }
  }
  if (queue) {
    disks->queue_ = std::move(queue);
  } else if (absl::StatusOr<std::unique_ptr<io::Queue>> ring = MakeUringQueue(); ring.ok()) {
    disks->queue_ = *std::move(ring);
    Log(LogLevel::kInfo, "the nvme tier uses io_uring");
  } else {
    disks->queue_ = io::MakeThreadQueue(kThreadsForEachDisk * static_cast<int>(paths.size()));
    Log(LogLevel::kInfo, "the nvme tier uses pread and pwrite, since io_uring is not available (",
        ring.status().message(), ")");
  }
  return disks;
}

absl::StatusOr<std::unique_ptr<Disks::TierFile>> Disks::CreateFile(size_t disk,
                                                                   uint64_t bytes) const {
  const io::Directory& directory = directories_[disk];
  RemoveOrphans(directory);
  const std::string name = kPrefix + RandomId() + kSuffix;
  ZEROD_ASSIGN_OR_RETURN(io::File created, directory.CreateFile(name, 0600));
  auto state = std::make_unique<TierFile>(directory, name, std::move(created), meters_);
  const int fd = state->file().fd();
  flock(fd, LOCK_EX | LOCK_NB);

  // Asked first, since a reservation that fails fills the disk for a moment.
  struct statfs info {};
  const uint64_t free_bytes = fstatfs(fd, &info) == 0 ? info.f_bavail * info.f_frsize : bytes;
  const absl::Status status = bytes > free_bytes ? io::FileError(ENOSPC) : io::Allocate(fd, bytes);
  if (absl::IsResourceExhausted(status)) {
    return Fail(status.code(), "it needs ", FormatBytes(bytes), " in ", directory.path(),
                ", which has ", FormatBytes(free_bytes), " free (", status.message(),
                "); make room there, or add a disk with --nvme-dir, or add a daemon");
  }
  ZEROD_RETURN_IF_ERROR(io::Cannot("reserve space for", state->file().path(), status));
  io::TryDirect(fd);
  meters_.reserved_bytes += state->size_bytes_ = bytes;
  return state;
}

}  // namespace zerod::server
