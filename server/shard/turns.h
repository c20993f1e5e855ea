// Tracks which micro-batch may push to each chunk next, in an attempt whose pushes are ordered.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "zerod/v1/shard.pb.h"

namespace zerod::server {

// Chunks are numbered within the shard. The lowest micro-batch that has not ended never waits.
class Turns {
 public:
  void Reset() {
    next_.clear();
    ended_ = 0;
  }

  bool HasCome(const v1::Push& push, std::span<const uint32_t> chunks) const {
    const uint32_t number = push.first_micro_batch();
    if (push.ends_micro_batch()) return ended_ >= number;
    return std::ranges::all_of(chunks, [&](uint32_t chunk) { return Next(chunk) >= number; });
  }

  bool HasPassed(const v1::Push& push, std::span<const uint32_t> chunks) const {
    const uint64_t number = push.first_micro_batch();
    if (push.ends_micro_batch()) return false;  // Repeating the end does no harm.
    return ended_ > number ||
           std::ranges::any_of(chunks, [&](uint32_t chunk) { return Next(chunk) > number + 1; });
  }

  void Take(const v1::Push& push, std::span<const uint32_t> chunks) {
    if (push.ends_micro_batch()) ended_ = std::max(ended_, push.first_micro_batch() + 1);
    for (const uint32_t chunk : chunks) {
      if (chunk >= next_.size()) next_.resize(chunk + 1);
      next_[chunk] = push.first_micro_batch() + 1;
    }
  }

 private:
  uint32_t Next(uint32_t chunk) const {
    return std::max(ended_, chunk < next_.size() ? next_[chunk] : 0);
  }

  std::vector<uint32_t> next_;  // for each chunk, the micro-batch after the last that pushed it
  uint32_t ended_ = 0;          // Every micro-batch below this one has ended.
};

}  // namespace zerod::server
