#include "common/io/directory.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>

#include "absl/time/clock.h"
#include "common/deadline.h"
#include "common/io/io_queue.h"

namespace zerod::io {
namespace {

constexpr int kDirectoryFlags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
constexpr absl::Duration kLockTimeout = absl::Minutes(5);
constexpr absl::Duration kOtherHostTimeout = absl::Minutes(1);

absl::Status CannotBecauseOfErrno(const char* verb, const std::string& path) {
  return Cannot(verb, path, FileError(errno));
}

absl::Status IsLink(const std::string& path) {
  return Refused(path, " is a link, which is not followed here");
}

// These file systems lock a directory on each host alone, and a file on all hosts.
bool IsOnNetwork(int fd) {
  // Older kernel headers lack the two numbers of SMB.
  constexpr std::array<uint32_t, 4> kTypes{NFS_SUPER_MAGIC, 0xFF534D42, 0xFE534D42,
                                           /*FUSE*/ 0x65735546};
  struct statfs info {};
  return fstatfs(fd, &info) == 0 &&
         std::ranges::count(kTypes, static_cast<uint32_t>(info.f_type)) > 0;
}

// Returns nothing if the file cannot be locked, since a full disk must still be cleaned up. The
// file stays, because another host's cache might not show that it was replaced.
std::optional<File> LockOutOtherHosts(const Directory& directory) {
  absl::StatusOr<File> file = directory.CreateFile(kLockName);
  if (file.ok()) {
    fchmod(file->fd(), 0666);  // Every user who saves here must open it for writing.
  } else if (file = directory.OpenLockFile(kLockName); !file.ok()) {
    return std::nullopt;
  }
  for (Deadline deadline(kOtherHostTimeout); deadline.Continue().ok();
       absl::SleepFor(Deadline::kSlice)) {
    const absl::StatusOr<bool> is_locked = file->TryLock(File::LockMode::kExclusive);
    if (!is_locked.ok()) return std::nullopt;
    if (*is_locked) return *std::move(file);
  }
  // NFS version 3 keeps a dead host's locks until that host is back.
  directory.Remove(kLockName).IgnoreError();
  return std::nullopt;
}

}  // namespace

absl::Status Cannot(const char* verb, const std::string& path, const absl::Status& cause) {
  return Annotate(cause, absl::StrCat("cannot ", verb, " ", path));
}

absl::Status File::Read(uint64_t offset_bytes, std::span<std::byte> out) const {
  constexpr size_t kMostBytes = 4 << 20;  // so that slow storage does not look like hung storage
  while (!out.empty()) {
    const ssize_t moved =
        pread(fd(), out.data(), std::min(out.size(), kMostBytes), static_cast<off_t>(offset_bytes));
    if (moved < 0 && errno == EINTR) continue;
    if (moved < 0) return CannotBecauseOfErrno("read", path_);
    if (moved == 0) return Fail(absl::StatusCode::kDataLoss, path_, " is truncated");
    offset_bytes += moved;
    out = out.subspan(moved);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> File::ReadText(uint64_t offset_bytes, size_t size_bytes) const {
  std::string text(size_bytes, 0);
  ZEROD_RETURN_IF_ERROR(Read(offset_bytes, std::as_writable_bytes(std::span(text))));
  return text;
}

absl::Status File::Append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t moved =
        pwrite(fd(), bytes.data(), bytes.size(), static_cast<off_t>(appended_bytes_));
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return Cannot("write", path_, FileError(moved < 0 ? errno : EIO));
    appended_bytes_ += moved;
    bytes = bytes.subspan(moved);
  }
  return absl::OkStatus();
}

absl::Status File::Sync() const {
  return fsync(fd()) == 0 ? absl::OkStatus() : CannotBecauseOfErrno("sync", path_);
}

absl::StatusOr<uint64_t> File::SizeBytes() const {
  struct stat info {};
  if (fstat(fd(), &info) != 0) return CannotBecauseOfErrno("examine", path_);
  return info.st_size;
}

absl::StatusOr<bool> File::TryLock(LockMode mode) const {
  if (flock(fd(), (mode == LockMode::kShared ? LOCK_SH : LOCK_EX) | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK) return false;
  return CannotBecauseOfErrno("lock", path_);
}

absl::StatusOr<Directory> Directory::Open(const std::string& path, IfMissing if_missing) {
  Descriptor fd(open(path.c_str(), kDirectoryFlags));
  if (fd.valid()) return Directory(std::move(fd), path);
  if (errno != ENOENT || if_missing == IfMissing::kFail) return CannotBecauseOfErrno("open", path);
  std::filesystem::path missing = std::filesystem::path(path).lexically_normal();
  if (!missing.has_filename()) missing = missing.parent_path();
  if (missing.empty() || missing == ".") return Cannot("open", path, FileError(ENOENT));
  ZEROD_ASSIGN_OR_RETURN(const Directory parent,
                         Open(missing.has_parent_path() ? missing.parent_path() : ".", if_missing));
  return parent.Child(missing.filename(), if_missing);
}

absl::StatusOr<Directory> Directory::Child(const std::string& name, IfMissing if_missing) const {
  if (if_missing == IfMissing::kCreate) {
    if (mkdirat(fd_.get(), name.c_str(), 0777) == 0) {
      ZEROD_RETURN_IF_ERROR(Sync());
    } else if (errno != EEXIST) {
      return CannotBecauseOfErrno("create", PathOf(name));
    }
  }
  Descriptor fd(openat(fd_.get(), name.c_str(), kDirectoryFlags | O_NOFOLLOW));
  if (fd.valid()) return Directory(std::move(fd), PathOf(name));
  const absl::Status cause = errno == ENOTDIR ? Refused("it is not a directory") : FileError(errno);
  struct stat info {};
  fstatat(fd_.get(), name.c_str(), &info, AT_SYMLINK_NOFOLLOW);
  return S_ISLNK(info.st_mode) ? IsLink(PathOf(name)) : Cannot("open", PathOf(name), cause);
}

absl::StatusOr<File> Directory::OpenFile(const std::string& name) const {
  const std::string path = PathOf(name);
  // Without O_NONBLOCK, opening a FIFO would wait for a writer.
  Descriptor fd(openat(fd_.get(), name.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  if (!fd.valid()) return errno == ELOOP ? IsLink(path) : CannotBecauseOfErrno("open", path);
  struct stat info {};
  if (fstat(fd.get(), &info) != 0) return CannotBecauseOfErrno("examine", path);
  if (!S_ISREG(info.st_mode)) return Refused(path, " is not a regular file");
  return File(std::move(fd), path);
}

absl::StatusOr<File> Directory::OpenLockFile(const std::string& name) const {
  const std::string path = PathOf(name);
  Descriptor fd(openat(fd_.get(), name.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!fd.valid()) return errno == ELOOP ? IsLink(path) : CannotBecauseOfErrno("open", path);
  return File(std::move(fd), path);
}

absl::StatusOr<File> Directory::CreateFile(const std::string& name, int permissions) const {
  const std::string path = PathOf(name);
  Descriptor fd(
      openat(fd_.get(), name.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, permissions));
  if (!fd.valid()) return CannotBecauseOfErrno("create", path);
  return File(std::move(fd), path);
}

absl::StatusOr<bool> Directory::Has(const std::string& name) const {
  absl::Status status = ChangeTime(name).status();
  if (status.ok() || absl::IsNotFound(status)) return status.ok();
  return status;
}

absl::StatusOr<absl::Time> Directory::ChangeTime(const std::string& name) const {
  struct stat info {};
  if (fstatat(fd_.get(), name.c_str(), &info, AT_SYMLINK_NOFOLLOW) != 0) {
    return CannotBecauseOfErrno("examine", PathOf(name));
  }
  return absl::TimeFromTimespec(info.st_ctim);
}

absl::StatusOr<std::vector<std::string>> Directory::List() const {
  struct Close {
    void operator()(DIR* entries) const { closedir(entries); }
  };
  const int fd = openat(fd_.get(), ".", kDirectoryFlags);
  const std::unique_ptr<DIR, Close> entries(fd < 0 ? nullptr : fdopendir(fd));
  if (!entries) return CannotBecauseOfErrno("list", path_);
  std::vector<std::string> names;
  while (true) {
    errno = 0;
    const dirent* const entry = readdir(entries.get());
    if (entry == nullptr) break;
    const std::string name = entry->d_name;
    if (name != "." && name != "..") names.push_back(name);
  }
  if (errno != 0) return CannotBecauseOfErrno("list", path_);
  std::sort(names.begin(), names.end());
  return names;
}

absl::Status Directory::Rename(const std::string& from, const std::string& to) const {
  if (renameat(fd_.get(), from.c_str(), fd_.get(), to.c_str()) == 0) return absl::OkStatus();
  return CannotBecauseOfErrno("rename a file to", PathOf(to));
}

absl::Status Directory::Move(const std::string& name, const Directory& to) const {
  if (renameat(fd_.get(), name.c_str(), to.fd_.get(), name.c_str()) == 0) return absl::OkStatus();
  return CannotBecauseOfErrno("move a file to", to.PathOf(name));
}

absl::Status Directory::Remove(const std::string& name) const {
  if (unlinkat(fd_.get(), name.c_str(), 0) == 0 ||
      (errno == EISDIR && unlinkat(fd_.get(), name.c_str(), AT_REMOVEDIR) == 0)) {
    return absl::OkStatus();
  }
  return CannotBecauseOfErrno("remove", PathOf(name));
}

absl::Status Directory::Sync() const {
  // EINVAL means that this file system cannot sync a directory.
  if (fsync(fd_.get()) == 0 || errno == EINVAL) return absl::OkStatus();
  return CannotBecauseOfErrno("sync", path_);
}

HeldLock::~HeldLock() {
  if (!directory_.valid()) return;
  if (file_) flock(file_->fd(), LOCK_UN);
  flock(directory_.get(), LOCK_UN);
}

absl::StatusOr<HeldLock> Directory::Lock() const {
  Descriptor lock(openat(fd_.get(), ".", kDirectoryFlags));
  if (!lock.valid()) return CannotBecauseOfErrno("open", path_);
  Deadline deadline(kLockTimeout);
  while (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    absl::SleepFor(Deadline::kSlice);
    ZEROD_RETURN_IF_ERROR(deadline.Continue("the process that has locked " + path_));
  }
  return HeldLock(std::move(lock),
                  IsOnNetwork(fd_.get()) ? LockOutOtherHosts(*this) : std::nullopt);
}

std::string Directory::PathOf(const std::string& name) const {
  return absl::StrCat(path_, path_.ends_with('/') ? "" : "/", name);
}

}  // namespace zerod::io
