// Writes a shard's part of checkpoints. Each save has a thread of its own, which may hang in its
// storage for ever. So nothing waits for that thread, and it borrows the shard only for moments.
#pragma once

#include <functional>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "server/shard/snapshots.h"
#include "server/shard/store.h"
#include "zerod/v1/snapshot.pb.h"

namespace zerod::server {

// Thread-safe.
class Saver {
 public:
  using Report = std::function<void(const v1::SnapshotReport&)>;

  Saver(const Store& store, Snapshots& snapshots, const Resources& resources, Report report)
      : store_(store), snapshots_(snapshots), resources_(resources), report_(std::move(report)) {}
  // Calls Close, and gives the last save a moment to remove its files.
  ~Saver();

  // Takes a save's commands: WritePart of a pinned snapshot, perhaps Publish, and then Release.
  // There is one save at a time, so WritePart gives up the one before. It never waits.
  void Queue(v1::SnapshotCommand command);
  // Stops the current save from reporting, publishing or pruning anything more. It never waits.
  void GiveUp();
  // Calls GiveUp, and returns once no save can use the constructor's arguments any more.
  void Close();

 private:
  // A save's thread reaches its shard and its daemon only through this, and only until Close.
  struct Loan {
    const Saver* saver ABSL_GUARDED_BY(mutex);
    absl::Mutex mutex;
  };
  class Task;

  const Store& store_;
  Snapshots& snapshots_;
  const Resources& resources_;
  const Report report_;
  const std::shared_ptr<Loan> loan_{new Loan{this}};
  absl::Mutex mutex_;
  std::shared_ptr<Task> task_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod::server
