// Owning a file descriptor, and reporting errno.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "common/status.h"

namespace zerod {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) close(fd_);
  }

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  // The caller then owns the descriptor.
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

// Returns a status whose message is "what: " and the text of errno.
inline absl::Status Errno(const char* what,
                          absl::StatusCode code = absl::StatusCode::kUnavailable) {
  const int error = errno;
  return Fail(code, what, ": ", std::generic_category().message(error));
}

}  // namespace zerod
