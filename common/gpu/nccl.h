// The seam to NCCL, which is loaded at run time and never linked.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/gpu/runtime.h"

namespace zerod::gpu {

// One end of a non-blocking communicator of two ranks. For one thread at a time, and no two threads
// may be inside NCCL for the same GPU. A call in progress is polled, or aborted, by its own thread.
//
// After its creation, and after each Send or Receive, nothing but Poll may be called until that
// gives true. Only then is the operation in its stream, so that an event may be recorded. There it
// blocks until the peer's operation of the same size meets it. A GPU runs the operations of all its
// communicators in the order of their issue. A peer that dies may never be reported.
class Communicator {
 public:
  // Aborts the communicator and its queued operations, whose buffers then hold garbage.
  virtual ~Communicator() = default;

  virtual absl::Status Send(std::span<const std::byte> values, Stream& stream) = 0;
  virtual absl::Status Receive(std::span<std::byte> values, Stream& stream) = 0;

  // Returns false for ncclInProgress. After an error the communicator can only be destroyed.
  virtual absl::StatusOr<bool> Poll() = 0;
};

// Thread-safe.
class Nccl {
 public:
  virtual ~Nccl() = default;

  // Returns a version like "2.28.9". Both ranks must have the same.
  virtual std::string Version() const = 0;
  // Returns NCCL_HOSTID, or "". NCCL refuses two ranks on one GPU unless theirs differ.
  virtual std::string HostId() const = 0;

  // Returns an id for one communicator. This process then listens for both ranks.
  virtual absl::StatusOr<std::string> NewId() = 0;
  // `rank` is 0 or 1.
  virtual absl::StatusOr<std::unique_ptr<Communicator>> Connect(Gpu& gpu, const std::string& id,
                                                                int rank) = 0;
};

}  // namespace zerod::gpu
