// Writes a few large files from start to end at the disk's speed, through fixed buffers and, where
// the file system allows, past the page cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/io/directory.h"
#include "common/io/io_queue.h"
#include "common/os/mapping.h"

namespace zerod::io {

// Only one thread may use a writer. After an error, every call fails.
class SequentialWriter {
 public:
  static constexpr size_t kBufferBytes = size_t{1} << 20;
  static constexpr size_t kFewestBuffers = 7;
  // So many buffers keep a fast disk busy.
  static constexpr size_t kAmpleBuffers = 24;

  // Up to `files` may be open at once. Each fills one buffer while the others are being written, so
  // for many files the same memory is cut into smaller buffers.
  static absl::StatusOr<std::unique_ptr<SequentialWriter>> Create(size_t buffers = kFewestBuffers,
                                                                  size_t files = 1);
  // Waits for the writes under way.
  ~SequentialWriter();

  // Takes an empty file, reserves the space that it will have, and returns its number.
  absl::StatusOr<size_t> Add(File file, uint64_t size_bytes);
  absl::Status Append(size_t file, std::span<const std::byte> bytes);
  // Writes what is left, syncs and closes the files. More may be added afterwards.
  absl::Status Finish();

 private:
  struct Stream {
    File file;
    uint64_t size_bytes = 0;
    uint64_t submitted_bytes = 0;
    std::byte* buffer = nullptr;
    size_t filled_bytes = 0;
  };

  SequentialWriter(Mapping memory, size_t files);
  void Submit(Stream& stream);
  absl::Status AwaitWrites();

  const Mapping memory_;
  const size_t buffer_bytes_;
  std::deque<Stream> streams_;
  absl::Mutex mutex_;
  std::vector<std::byte*> free_ ABSL_GUARDED_BY(mutex_);
  int writing_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  const std::unique_ptr<Queue> queue_;  // last, since its threads use the rest
};

}  // namespace zerod::io
