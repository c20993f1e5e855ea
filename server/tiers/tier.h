// A tier is where a shard's state lives. The state is cut into batches of consecutive chunks. One
// array of one batch is a block, which is contiguous, at most kFrameBytes, and starts as zeros.
#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/footprint.h"

namespace zerod::server {

using ArraySet = std::bitset<kMaxArrays>;
// The addresses of a batch's blocks, by array. Only those that were asked for may be used.
using Blocks = std::array<std::byte*, kMaxArrays>;

inline ArraySet Only(ArrayId array) { return ArraySet().set(array); }

// An access says which blocks of a batch are about to be used, and how.
struct Access {
  Access& operator|=(const Access& other) {
    read |= other.read;
    written |= other.written;
    return *this;
  }

  size_t batch = 0;
  ArraySet read;
  // A block that is written but not read must be overwritten whole, by its only user.
  ArraySet written;
  // Whether this is one of the accesses that BeginPass announced, acquired in about their order.
  bool in_pass = false;
};

// A tier is thread-safe, but does not keep the users of one block out of each other's way.
class Tier {
 public:
  struct Release {
    void operator()(Tier* tier) const { tier->Return(access); }
    Access access;
  };
  // A loan keeps blocks in host memory. A thread may have one, and must not wait while it does.
  struct Loan {
    Blocks blocks{};
    std::unique_ptr<Tier, Release> release;
  };

  virtual ~Tier() = default;

  // Arrays that the batch does not have are ignored. After an error the state is lost, and every
  // call fails.
  virtual absl::StatusOr<Loan> Acquire(const Access& access) = 0;

  // Announces an update's accesses, by ascending batch. Each must then be acquired.
  virtual void BeginPass(const std::vector<Access>& /*accesses*/) {}

  // Lets the tier forget the block's values. Nobody may hold the block.
  virtual void Discard(size_t /*batch*/, ArrayId /*array*/) {}

  // Lets the tier free the batch, which will never be used again.
  virtual void Retire(size_t /*batch*/) {}

 protected:
  virtual void Return(const Access& /*access*/) {}
};

}  // namespace zerod::server
