#include "server/tiers/disks.h"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "server/log.h"
#include "server/tiers/uring_queue.h"

namespace zerod::server {
namespace {

constexpr char kPrefix[] = "zerod-";
constexpr char kSuffix[] = ".state";
constexpr int kThreadsForEachDisk = 16;

// Removes the files of dead daemons; a file is locked for as long as its daemon lives. Returns what
// the others will still take, on a file system that could not reserve their space.
uint64_t SweepTierFiles(const io::Directory& directory) {
  constexpr int64_t kStatBlockBytes = 512;
  uint64_t promised_bytes = 0;
  for (const std::string& name : directory.List().value_or(std::vector<std::string>())) {
    if (!name.starts_with(kPrefix) || !name.ends_with(kSuffix)) continue;
    const absl::StatusOr<io::File> file = directory.OpenFile(name);
    if (!file.ok()) continue;
    if (file->TryLock(io::File::LockMode::kShared).value_or(false) && directory.Remove(name).ok()) {
      Log(LogLevel::kInfo, "removed ", file->path(), ", which a dead daemon had left");
    } else if (struct stat info{}; fstat(file->fd(), &info) == 0) {
      promised_bytes += std::max<int64_t>(info.st_size - info.st_blocks * kStatBlockBytes, 0);
    }
  }
  return promised_bytes;
}

bool IsInMemory(const io::Directory& directory) {
  struct statfs info {};
  return statfs(directory.path().c_str(), &info) == 0 &&
         (info.f_type == TMPFS_MAGIC || info.f_type == RAMFS_MAGIC);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Disks>> Disks::Open(const std::vector<std::string>& paths,
                                                   std::unique_ptr<io::Queue> queue) {
  std::unique_ptr<Disks> disks(new Disks());
  if (paths.empty()) return disks;
  for (const std::string& path : paths) {
    ZEROD_ASSIGN_OR_RETURN(io::Directory directory,
                           io::Directory::Open(path, io::Directory::IfMissing::kCreate));
    disks->directories_.push_back(std::move(directory));
  }
  for (size_t disk = 0; disk < paths.size(); ++disk) {
    ZEROD_ASSIGN_OR_RETURN(const auto probe, disks->Allocate(disk, io::kAlignmentBytes));
    if (IsInMemory(disks->directories_[disk])) {
      Log(LogLevel::kWarning, paths[disk], " is in memory, so its files count against --memory");
    } else if (!io::TryDirect(probe->file.fd())) {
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

absl::StatusOr<std::unique_ptr<Disks::TierFile>> Disks::CreateFile(size_t disk, uint64_t bytes,
                                                                   MemoryBudget& budget) const {
  if (!IsInMemory(directories_[disk])) return Allocate(disk, bytes);
  absl::StatusOr<MemoryBudget::Reservation> memory = budget.Reserve(bytes, kReservePatience);
  ZEROD_RETURN_IF_ERROR(Annotate(memory.status(), "the nvme tier's directory " +
                                                      directories_[disk].path() +
                                                      " is in memory, and not on a disk"));
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<TierFile> file, Allocate(disk, bytes));
  file->memory = *std::move(memory);
  return file;
}

absl::StatusOr<std::unique_ptr<Disks::TierFile>> Disks::Allocate(size_t disk,
                                                                 uint64_t bytes) const {
  const io::Directory& directory = directories_[disk];
  const uint64_t promised_bytes = SweepTierFiles(directory);
  const std::string name = kPrefix + RandomId() + kSuffix;
  ZEROD_ASSIGN_OR_RETURN(io::File created, directory.CreateFile(name, 0600));
  // NOLINTNEXTLINE(modernize-make-unique): not every compiler can initialize an aggregate so.
  std::unique_ptr<TierFile> state(new TierFile{{}, directory, name, std::move(created), meters_});
  const int fd = state->file.fd();
  // Where there are no locks, nobody can take the file for an orphan either.
  state->file.TryLock(io::File::LockMode::kExclusive).IgnoreError();

  // The free space is checked first, since a reservation that fails fills the disk for a moment.
  struct statfs info {};
  uint64_t free_bytes = bytes;
  if (fstatfs(fd, &info) == 0) {
    free_bytes = info.f_bavail * info.f_frsize;
    free_bytes -= std::min(free_bytes, promised_bytes);
  }
  const absl::Status status = bytes > free_bytes ? io::FileError(ENOSPC) : io::Allocate(fd, bytes);
  if (absl::IsResourceExhausted(status)) {
    return Fail(status.code(), "it needs ", FormatBytes(bytes), " in ", directory.path(),
                ", which has ", FormatBytes(free_bytes), " free (", status.message(),
                "); make room there, or add a disk with --nvme-dir, or add a daemon");
  }
  ZEROD_RETURN_IF_ERROR(io::Cannot("reserve space for", state->file.path(), status));
  io::TryDirect(fd);
  meters_.reserved_bytes += state->size_bytes = bytes;
  return state;
}

}  // namespace zerod::server
