// Memory from mmap. A forked child does not inherit it.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/statusor.h"
#include "common/os/descriptor.h"

namespace zerod {

class Mapping {
 public:
  // The memory is zeroed, and in huge pages where the kernel allows.
  static absl::StatusOr<Mapping> Private(size_t bytes);
  // This is like Private, but for a range of which only a part may ever be touched.
  static absl::StatusOr<Mapping> Sparse(size_t bytes);
  // `memory` must be sealed against shrinking, so that no peer can make an access fault.
  static absl::StatusOr<Mapping> Shared(const Descriptor& memory, size_t bytes);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  static absl::StatusOr<Mapping> Map(int fd, int flags, size_t bytes);

  std::span<std::byte> bytes_;
};

// Returns a memfd of a sealed size, which has no name in any file system.
absl::StatusOr<Descriptor> CreateSharedMemory(size_t bytes);

// Gives the pages of a part of a private mapping back to the kernel. They read as zeros again.
void ReturnPages(std::span<std::byte> bytes);

// Keeps huge pages out of the bytes, so that only what is touched takes memory.
void UseSmallPages(std::span<std::byte> bytes);

// Faults in memory that is still all zeros, so that this process is charged for it now.
void Prefault(std::span<std::byte> bytes);

}  // namespace zerod
