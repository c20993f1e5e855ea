// Where a shard's state lives. It is cut into batches of consecutive chunks, and one plane of one
// batch is a block: contiguous, and at most kFrameBytes. All blocks start as zeros.
#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/footprint.h"

namespace zerod::server {

using PlaneSet = std::bitset<kPlanes>;
// Where a batch's blocks are. Only those that were asked for may be used.
using Blocks = std::array<std::byte*, kPlanes>;

inline PlaneSet Only(int plane) { return PlaneSet().set(plane); }

struct Access {
  size_t batch = 0;
  PlaneSet read;
  // A block that is written but not read must be overwritten whole, by its only user.
  PlaneSet written;
  // It is the next access of the pass, or nearly.
  bool in_pass = false;
};

// Thread-safe. Users of the same block keep out of each other's way themselves.
class Tier {
 public:
  struct Release {
    void operator()(Tier* tier) const { tier->Return(access); }
    Access access;
  };
  // Keeps blocks in memory. A thread may have one at a time, and must not wait while it does.
  struct Hold {
    Blocks blocks{};
    std::unique_ptr<Tier, Release> release;
  };

  virtual ~Tier() = default;

  // Planes that the batch does not have are ignored. After an error the state is lost, and every
  // call fails.
  virtual absl::StatusOr<Hold> Acquire(const Access& access) = 0;

  // Announces an update's accesses, by ascending batch. Each must then be acquired.
  virtual void BeginPass(const std::vector<Access>& /*accesses*/) {}

  // The block's values are of no more use, and may become any others. Nobody may hold it.
  virtual void Discard(size_t /*batch*/, Plane /*plane*/) {}

  // None of the batch's blocks will be used again.
  virtual void Retire(size_t /*batch*/) {}

 protected:
  virtual void Return(const Access& /*access*/) {}
};

}  // namespace zerod::server
