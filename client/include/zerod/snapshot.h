// Reading a job's weights without joining it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "zerod/credentials.h"
#include "zerod/job.h"

namespace zerod {

struct ReaderOptions {
  // Any daemons of the cluster, separated by commas.
  std::string address = "127.0.0.1:7460";
  std::string job;
  Transport transport = Transport::kAuto;
  // For each wait, such as that for a job whose weights are being written.
  double timeout_s = 1800;
  // Asked about every 50 ms of a wait. True ends the call with CANCELLED.
  std::function<bool()> interrupted = nullptr;
  Credentials credentials = {};
};

// The weights and buffers of one step, for as long as it lives, while training goes on.
//
// Daemons copy what a step is about to change. Where they have no room, the step waits until those
// values have been read once; a reader that keeps it waiting loses its snapshot, and gets ABORTED.
// One thread at a time may use it. A forked child must not, and may destroy it.
class Snapshot {
 public:
  // With `masters`, trainable tensors are read in float32, and otherwise in their own dtype.
  static absl::StatusOr<std::unique_ptr<Snapshot>> Open(const ReaderOptions& options,
                                                        bool masters = false);
  ~Snapshot();

  uint64_t step() const;
  const JobSpec& spec() const;
  // Read tensors in the order of their ids, which is the order in which steps change them.
  absl::Status Fetch(std::span<const View> views);

 private:
  struct Impl;
  explicit Snapshot(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace zerod
