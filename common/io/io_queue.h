// Asynchronous reads and writes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "absl/status/status.h"

namespace zerod::io {

// O_DIRECT may require this alignment of an address, an offset and a length.
inline constexpr size_t kAlignmentBytes = 4096;

struct Request {
  int fd = -1;
  bool write = false;
  uint64_t offset_bytes = 0;
  std::span<std::byte> bytes;
};

// Thread-safe. Its users bound how much they submit, and wait for all of it before it is destroyed.
class Queue {
 public:
  virtual ~Queue() = default;

  // Never blocks. `done` runs on a thread of the queue, and gets what one system call gives: the
  // bytes moved, which may be too few, or minus errno. It may submit more.
  virtual void Submit(const Request& request, std::function<void(int64_t)> done) = 0;
};

// Returns a queue whose threads call pread and pwrite.
std::unique_ptr<Queue> MakeThreadQueue(int threads);

// Submits until all bytes have moved. An error's message is its cause alone.
void Transfer(Queue& queue, const Request& request, std::function<void(absl::Status)> done);

// Bypasses the page cache from now on, if a real read shows that the file system can. The file must
// be open for reading, and not empty.
bool TryDirect(int fd);

// Gives an empty file this size, and reserves its space if the file system can do so without
// writing it. Otherwise the file is sparse. Fails with errno's text. Call before TryDirect.
absl::Status Allocate(int fd, uint64_t bytes);

// Maps errno to RESOURCE_EXHAUSTED for a full disk, NOT_FOUND, PERMISSION_DENIED or INTERNAL.
absl::Status FileError(int error);

}  // namespace zerod::io
