// An open directory, and the files directly in it. Every error names the path.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/os/descriptor.h"

namespace zerod::io {

// A file does no buffering.
class File {
 public:
  File(Descriptor fd, std::string path) : fd_(std::move(fd)), path_(std::move(path)) {}

  absl::Status Read(uint64_t offset_bytes, std::span<std::byte> out) const;
  // Use this only for small files and headers, whose size the caller has bounded.
  absl::StatusOr<std::string> ReadText(uint64_t offset_bytes, size_t size_bytes) const;
  absl::Status Append(std::span<const std::byte> bytes);
  absl::Status Append(std::string_view text) { return Append(std::as_bytes(std::span(text))); }
  // After an error the data may be lost, whatever a second call says.
  absl::Status Sync() const;
  absl::StatusOr<uint64_t> SizeBytes() const;

  enum class LockMode { kShared, kExclusive };
  // Locks the file until it is closed. Returns false if another holds the lock, and an error if the
  // file system has no locks. On NFS an exclusive lock needs a file that is open for writing.
  absl::StatusOr<bool> TryLock(LockMode mode) const;

  int fd() const { return fd_.get(); }
  const std::string& path() const { return path_; }

 private:
  Descriptor fd_;
  std::string path_;
  uint64_t appended_bytes_ = 0;
};

// Unlocks explicitly, since closing would not release the lock if a child was forked meanwhile.
class HeldLock {
 public:
  HeldLock(Descriptor directory, std::optional<File> file)
      : directory_(std::move(directory)), file_(std::move(file)) {}
  HeldLock(HeldLock&&) = default;
  ~HeldLock();

 private:
  Descriptor directory_;
  std::optional<File> file_;
};

inline constexpr char kLockName[] = ".zerod-lock";

// A `name` is one component of a path. No method that takes one follows a link.
class Directory {
 public:
  enum class IfMissing { kFail, kCreate };

  // This follows links. A directory that it creates is durable.
  static absl::StatusOr<Directory> Open(const std::string& path,
                                        IfMissing if_missing = IfMissing::kFail);
  // Fails with FAILED_PRECONDITION if the child is a link, or no directory.
  absl::StatusOr<Directory> Child(const std::string& name,
                                  IfMissing if_missing = IfMissing::kFail) const;

  // Opens a regular file for reading, and refuses any other kind.
  absl::StatusOr<File> OpenFile(const std::string& name) const;
  // Opens the file for writing, and creates it if it is missing.
  absl::StatusOr<File> OpenLockFile(const std::string& name) const;
  // Opens a new file for reading and writing. Fails if the file exists.
  absl::StatusOr<File> CreateFile(const std::string& name, int permissions = 0666) const;
  // After an error it is unknown whether the file exists.
  absl::StatusOr<bool> Has(const std::string& name) const;
  // Returns when the file was last written or renamed, by the file system's clock.
  absl::StatusOr<absl::Time> ChangeTime(const std::string& name) const;
  absl::StatusOr<std::vector<std::string>> List() const;

  // Replaces `to` atomically. That is durable only after Sync.
  absl::Status Rename(const std::string& from, const std::string& to) const;
  absl::Status Move(const std::string& name, const Directory& to) const;
  // Removes a file, or an empty directory.
  absl::Status Remove(const std::string& name) const;
  absl::Status Sync() const;

  // Keeps other holders of the lock out while the result lives, where the file system has locks.
  // On a network file system it leaves a file named kLockName. A holder on another host loses the
  // lock once it has kept this call waiting for a minute.
  absl::StatusOr<HeldLock> Lock() const;

  const std::string& path() const { return path_; }
  std::string PathOf(const std::string& name) const;

 private:
  Directory(Descriptor fd, std::string path) : fd_(std::move(fd)), path_(std::move(path)) {}

  Descriptor fd_;
  std::string path_;
};

// Returns the cause with "cannot VERB PATH: " before its message.
absl::Status Cannot(const char* verb, const std::string& path, const absl::Status& cause);

}  // namespace zerod::io
