// Counts threads that are still in the file system although their save or load was given up. A
// system call cannot be interrupted, so they are left behind, and nothing starts where many hang.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace zerod::checkpoint {

// Thread-safe, and owned by a shared_ptr. A `place` is a directory that stands for its storage.
class HungThreads : public std::enable_shared_from_this<HungThreads> {
 public:
  static constexpr int kMostInOnePlace = 4;
  // Storage that works lets a thread remove its files and end within this time.
  static constexpr absl::Duration kPatience = absl::Seconds(2);

  // Counts one more thread for as long as the result lives.
  std::shared_ptr<void> Add(const std::string& place);
  // Call this before a save. It waits a moment for the threads, since the save may need their room.
  absl::Status Admit(const std::string& place);

 private:
  absl::Mutex mutex_;
  std::map<std::string, int> counts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod::checkpoint
