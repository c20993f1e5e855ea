// The snapshots that a shard keeps readable while its state changes.
//
// A snapshot reads a block in place until something is about to change it. Then the block is copied
// into spare memory or, if there is none, the change waits until the block has been read. A reader
// that takes too long loses its snapshot; the change always goes ahead.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/shard/store.h"
#include "server/tiers/spare_memory.h"
#include "zerod/v1/snapshot.pb.h"

namespace zerod::server {

// Thread-safe. No caller may hold blocks of the tier.
class Snapshots {
 public:
  using OnAbandoned = std::function<void(uint64_t id, const absl::Status& why)>;

  Snapshots(const Store& store, MemoryBudget& budget, OnAbandoned on_abandoned);

  // Takes a snapshot. Nothing may change the state meanwhile. A rescue's holds the backups too.
  absl::Status Pin(uint64_t id, const v1::Pin& pin);
  void Release(uint64_t id);
  // Releases the coordinator's snapshots. A rescue's stays, since it ends with its own stream.
  void ReleaseCoordinated();
  // Releases every snapshot, now and from now on.
  void Shut();
  bool Has(uint64_t id);
  bool IsEmpty();

  // Fails with ABORTED if the snapshot is gone, or no longer has these values.
  absl::Status Read(uint64_t id, const Chunk& chunk, ArrayId array, const Region& region,
                    std::byte* out);

  // Call this before each update or write round. The waits of one change are timed together.
  void BeginChange();
  // Call this before changing these blocks. It fails only if the tier does.
  absl::Status Preserve(size_t batch, ArraySet arrays);

 private:
  struct Version {
    enum class State : uint8_t { kAbsent, kInPlace, kCopied };

    State state = State::kAbsent;
    uint32_t unread_bytes = 0;
    std::shared_ptr<const std::byte> copy;
  };
  struct Snapshot {
    bool is_save() const { return pin.contents() >= v1::Pin::CONTENTS_STATE; }

    v1::Pin pin;
    MemoryBudget::Reservation records;  // null for the one that kChunkRecordBytes covers
    std::vector<Version> blocks;        // by batch, then array
    absl::Time last_read = absl::InfinitePast();
    absl::Status abandoned;
  };
  // What the snapshots need of one block before it may change.
  struct Claims {
    bool wants_copy = false;
    std::optional<uint64_t> blocker;  // a snapshot that has yet to read it in place
  };

  absl::StatusOr<Snapshot*> Find(uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Gives `copy`, if there is one, to the snapshots that may have it. With `give_up`, those that
  // have read the block and get no copy lose it.
  Claims AssignCopy(size_t block, const std::shared_ptr<const std::byte>& copy, bool give_up);
  // Waits a little for the snapshot to read the block, or abandons it if it has taken too long.
  void AwaitReader(uint64_t id, size_t block);

  const Store& store_;
  MemoryBudget& budget_;
  SpareMemory memory_;
  const OnAbandoned on_abandoned_;
  // Shared while a batch is read in place, and held alone to decide that it may change.
  const std::unique_ptr<absl::Mutex[]> batch_mutexes_;

  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::map<uint64_t, Snapshot> snapshots_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Time> waiting_since_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_saved_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  bool shut_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace zerod::server
