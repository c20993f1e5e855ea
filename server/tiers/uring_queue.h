// An io::Queue on io_uring.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "common/io/io_queue.h"

namespace zerod::server {

// Fails where io_uring is blocked or too old.
absl::StatusOr<std::unique_ptr<io::Queue>> MakeUringQueue();

}  // namespace zerod::server
