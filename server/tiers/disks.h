// The daemon's --nvme-dir directories, and the files that hold shards in them.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/directory.h"
#include "common/io/io_queue.h"
#include "server/tiers/memory_budget.h"

namespace zerod::server {

// Thread-safe. It must outlive its files.
class Disks {
 public:
  struct Meters {
    std::atomic<uint64_t> reserved_bytes = 0;
    std::atomic<uint64_t> read_bytes = 0;
    std::atomic<uint64_t> written_bytes = 0;
  };

  // A tier's file reads as zeros at first, and is removed when this object is destroyed.
  struct TierFile {
    ~TierFile() {
      directory.Remove(name).IgnoreError();
      meters.reserved_bytes -= size_bytes;
    }

    MemoryBudget::Reservation memory;  // given back after the file is closed
    const io::Directory& directory;
    const std::string name;
    const io::File file;
    Meters& meters;
    uint64_t size_bytes = 0;
  };

  // Tries each directory, and removes the files of daemons that have died. Without a `queue` it
  // takes io_uring, or threads where that is blocked. Without `paths` it has no queue.
  static absl::StatusOr<std::unique_ptr<Disks>> Open(const std::vector<std::string>& paths,
                                                     std::unique_ptr<io::Queue> queue = nullptr);

  size_t size() const { return directories_.size(); }
  io::Queue& queue() const { return *queue_; }
  Meters& meters() const { return meters_; }

  // Creates a file and reserves its space, in `budget` too if the directory is in memory, as on
  // tmpfs. Without room it fails with RESOURCE_EXHAUSTED, and gives the numbers.
  absl::StatusOr<std::unique_ptr<TierFile>> CreateFile(size_t disk, uint64_t bytes,
                                                       MemoryBudget& budget) const;

 private:
  Disks() = default;

  absl::StatusOr<std::unique_ptr<TierFile>> Allocate(size_t disk, uint64_t bytes) const;

  std::vector<io::Directory> directories_;
  std::unique_ptr<io::Queue> queue_;
  mutable Meters meters_;
};

}  // namespace zerod::server
