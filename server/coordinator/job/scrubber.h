// Compares the copies of a job's chunks, a few at each step.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

#include "absl/status/status.h"
#include "server/coordinator/job_setup.h"

namespace zerod::server {

class Scrubber {
 public:
  // Every chunk is compared within so many steps.
  static constexpr int64_t kStepsPerRound = 256;

  // Returns the command that names the next chunks to compare.
  v1::Measure Next(const Layout& layout, uint64_t step);
  // Fails with DATA_LOSS, at most once after each Next, if the copies of a chunk differ.
  absl::Status Add(const JobSetup& job, size_t shard, const v1::Measurement& measurement);

  uint64_t mismatches() const { return mismatches_; }

 private:
  struct Report {
    size_t shard;
    uint64_t checksum;
  };

  v1::Measure measure_;
  std::map<uint64_t, Report> first_;  // by chunk
  bool has_mismatch_ = false;
  uint64_t mismatches_ = 0;
};

}  // namespace zerod::server
