// The daemon's --nvme-dir directories, and the files that hold shards in them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/directory.h"
#include "common/io/io_queue.h"

namespace zerod::server {

// Thread-safe. It must outlive its files.
class Disks {
 public:
  // Reads as zeros at first, and is removed with this object.
  class StateFile {
   public:
    StateFile(const io::Directory& directory, std::string name, io::File file)
        : directory_(directory), name_(std::move(name)), file_(std::move(file)) {}
    StateFile(const StateFile&) = delete;
    StateFile& operator=(const StateFile&) = delete;
    ~StateFile() { directory_.Remove(name_).IgnoreError(); }

    const io::File& file() const { return file_; }

   private:
    const io::Directory& directory_;
    const std::string name_;
    const io::File file_;
  };

  // Tries each directory, and removes the files of daemons that have died. Without a `queue` it
  // takes io_uring, or threads where that is blocked.
  static absl::StatusOr<std::unique_ptr<Disks>> Open(const std::vector<std::string>& paths,
                                                     std::unique_ptr<io::Queue> queue = nullptr);

  size_t size() const { return directories_.size(); }
  io::Queue& queue() const { return *queue_; }

  // With all its space reserved. RESOURCE_EXHAUSTED gives the numbers.
  absl::StatusOr<std::unique_ptr<StateFile>> CreateFile(size_t disk, uint64_t bytes) const;

 private:
  Disks() = default;

  std::vector<io::Directory> directories_;
  std::unique_ptr<io::Queue> queue_;
};

}  // namespace zerod::server
