// Writes a shard's part of checkpoints, on a thread of its own, so that no step waits for a disk
// that it need not wait for.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/io/directory.h"
#include "server/shard/snapshots.h"
#include "server/shard/store.h"
#include "zerod/v1/snapshot.pb.h"

namespace zerod::server {

class Saver {
 public:
  using Report = std::function<void(const v1::SnapshotReport&)>;

  Saver(const Store& store, Snapshots& snapshots, const Resources& resources, Report report)
      : store_(store), snapshots_(snapshots), resources_(resources), report_(std::move(report)) {}
  // Carries out what is queued. Shut the snapshots first, to cut that short.
  ~Saver();

  // WritePart, Publish or Release. The coordinator has one save under way at a time, which bounds
  // the queue. Thread-safe.
  void Queue(v1::SnapshotCommand command);

 private:
  void Run();
  absl::Status Write(uint64_t snapshot, const v1::WritePart& command, v1::SnapshotReport& answer);
  // Refuses a path that is not under a root, or that gets there through a link.
  absl::StatusOr<io::Directory> Open(
      const v1::Destination& destination,
      io::Directory::IfMissing if_missing = io::Directory::IfMissing::kFail) const;
  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return stopping_ || !queue_.empty(); }

  const Store& store_;
  Snapshots& snapshots_;
  const Resources& resources_;
  const Report report_;
  absl::Mutex mutex_;
  std::deque<v1::SnapshotCommand> queue_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace zerod::server
