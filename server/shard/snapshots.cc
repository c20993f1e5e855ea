#include "server/shard/snapshots.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "absl/time/clock.h"
#include "common/deadline.h"
#include "common/protocol.h"
#include "common/status.h"

namespace zerod::server {
namespace {

constexpr absl::StatusCode kAborted = absl::StatusCode::kAborted;

// Returns the half-open range of the tensor's arrays that a snapshot holds.
std::pair<ArrayId, ArrayId> ArraysOf(const TensorLayout& tensor, v1::Pin::Contents contents) {
  if (contents == v1::Pin::CONTENTS_WEIGHTS) return {kWeights, kWeights + 1};
  if (contents == v1::Pin::CONTENTS_STATE_WITHOUT_FROZEN &&
      tensor.kind() == v1::TENSOR_KIND_FROZEN) {
    return {};
  }
  return {kMaster, contents == v1::Pin::CONTENTS_MASTERS ? kFirstSlot : EndOfArrays(tensor)};
}

// Returns the indexes in a snapshot of the blocks from which the array is read.
absl::InlinedVector<size_t, 2> IndexesOf(const Chunk& chunk, ArrayId array) {
  absl::InlinedVector<size_t, 2> indexes;
  const ArraySet blocks = chunk.BlocksOf(array);
  for (ArrayId block = 0; block < kMaxArrays; ++block) {
    if (blocks[block]) indexes.push_back(chunk.batch() * kMaxArrays + block);
  }
  return indexes;
}

}  // namespace

Snapshots::Snapshots(const Store& store, MemoryBudget& budget, OnAbandoned on_abandoned)
    : store_(store),
      budget_(budget),
      memory_(budget),
      on_abandoned_(std::move(on_abandoned)),
      batch_mutexes_(std::make_unique<absl::Mutex[]>(store.batches())) {}

absl::Status Snapshots::Pin(uint64_t id, const v1::Pin& pin) {
  Snapshot snapshot{.pin = pin};
  const size_t blocks = store_.batches() * kMaxArrays;
  mutex_.Lock();
  const bool prepaid = std::all_of(snapshots_.begin(), snapshots_.end(), [](const auto& entry) {
    return entry.second.records != nullptr;
  });
  mutex_.Unlock();
  if (!prepaid) {
    ZEROD_ASSIGN_OR_RETURN(snapshot.records,
                           budget_.Reserve(blocks * sizeof(Version), kReservePatience));
  }
  snapshot.blocks.resize(blocks);
  for (const Chunk& chunk : store_.chunks()) {
    if (!chunk.is_primary() && id < kFirstRescueSnapshot) continue;
    const auto [first, end] = ArraysOf(chunk.tensor(), pin.contents());
    for (ArrayId array = first; array < end; ++array) {
      for (const size_t block : IndexesOf(chunk, array)) {
        snapshot.blocks[block].state = Version::State::kInPlace;
        snapshot.blocks[block].unread_bytes += chunk.SizeBytes(array);
      }
    }
  }
  absl::MutexLock lock(&mutex_);
  if (!shut_) snapshots_[id] = std::move(snapshot);
  return absl::OkStatus();
}

void Snapshots::Release(uint64_t id) {
  absl::MutexLock lock(&mutex_);
  const auto found = snapshots_.find(id);
  if (found == snapshots_.end()) return;
  if (found->second.is_save()) last_saved_ = absl::Now();
  snapshots_.erase(found);
  changed_.SignalAll();
}

void Snapshots::ReleaseCoordinated() {
  absl::MutexLock lock(&mutex_);
  snapshots_.erase(snapshots_.begin(), snapshots_.lower_bound(kFirstRescueSnapshot));
  changed_.SignalAll();
}

void Snapshots::Shut() {
  absl::MutexLock lock(&mutex_);
  shut_ = true;
  snapshots_.clear();
  changed_.SignalAll();
}

bool Snapshots::Has(uint64_t id) {
  absl::MutexLock lock(&mutex_);
  return snapshots_.contains(id);
}

bool Snapshots::IsEmpty() {
  absl::MutexLock lock(&mutex_);
  return snapshots_.empty();
}

absl::StatusOr<Snapshots::Snapshot*> Snapshots::Find(uint64_t id) {
  const auto found = snapshots_.find(id);
  if (found == snapshots_.end()) return Fail(kAborted, "the snapshot has ended");
  ZEROD_RETURN_IF_ERROR(found->second.abandoned);
  return &found->second;
}

absl::Status Snapshots::Read(uint64_t id, const Chunk& chunk, ArrayId array, const Region& region,
                             std::byte* out) {
  const auto indexes = IndexesOf(chunk, array);
  absl::ReaderMutexLock in_place(&batch_mutexes_[chunk.batch()]);
  std::array<std::shared_ptr<const std::byte>, kMaxArrays> copies;
  Access uncopied = chunk.AccessToRead(array);
  {
    absl::MutexLock lock(&mutex_);
    ZEROD_ASSIGN_OR_RETURN(const Snapshot* snapshot, Find(id));
    const auto [first, end] = ArraysOf(chunk.tensor(), snapshot->pin.contents());
    if (array < first || array >= end) return Invalid("the snapshot does not hold these values");
    for (const size_t block : indexes) {
      const Version& version = snapshot->blocks[block];
      if (version.state == Version::State::kAbsent) {
        return Fail(kAborted, "'", chunk.tensor().name(), "' was read from the snapshot before, ",
                    "and --memory had no room to keep it any longer; take a new snapshot");
      }
      copies[block % kMaxArrays] = version.copy;
      if (version.copy) uncopied.read.reset(block % kMaxArrays);
    }
  }
  {
    Tier::Loan loan;
    if (uncopied.read.any()) {
      ZEROD_ASSIGN_OR_RETURN(loan, store_.tier().Acquire(uncopied));
    }
    for (ArrayId block = 0; block < kMaxArrays; ++block) {
      if (copies[block]) loan.blocks[block] = const_cast<std::byte*>(copies[block].get());
    }
    chunk.Read(OnHost(), loan.blocks, array, region, out);
  }

  absl::MutexLock lock(&mutex_);
  ZEROD_ASSIGN_OR_RETURN(Snapshot * snapshot, Find(id));
  for (const size_t block : indexes) {
    Version& version = snapshot->blocks[block];
    if (version.unread_bytes == 0) continue;
    version.unread_bytes -= std::min<size_t>(version.unread_bytes, chunk.SizeBytes(array, region));
    (snapshot->is_save() ? last_saved_ : snapshot->last_read) = absl::Now();
    if (version.unread_bytes > 0) continue;
    if (snapshot->is_save()) version = {};
    changed_.SignalAll();
  }
  return absl::OkStatus();
}

void Snapshots::BeginChange() {
  absl::MutexLock lock(&mutex_);
  waiting_since_.reset();
}

// Only the oldest save is being written. Later ones get no copies, so that saves which come faster
// than the disk takes them slow the job down, and do not pile up in memory.
Snapshots::Claims Snapshots::AssignCopy(size_t block, const std::shared_ptr<const std::byte>& copy,
                                        bool give_up) {
  absl::MutexLock lock(&mutex_);
  Claims claims;
  bool seen_save = false;
  for (auto& [id, snapshot] : snapshots_) {
    if (!snapshot.abandoned.ok()) continue;
    const bool may_copy = !snapshot.is_save() || !std::exchange(seen_save, true);
    Version& version = snapshot.blocks[block];
    if (version.state != Version::State::kInPlace) continue;
    if (may_copy && copy) {
      version.state = Version::State::kCopied;
      version.copy = copy;
    } else if (version.unread_bytes == 0 && give_up) {
      version = {};
    } else {
      claims.wants_copy |= may_copy;
      if (version.unread_bytes > 0) claims.blocker = id;
    }
  }
  return claims;
}

absl::Status Snapshots::Preserve(size_t batch, ArraySet arrays) {
  for (ArrayId array = 0; array < kMaxArrays; ++array) {
    const size_t block = batch * kMaxArrays + array;
    while (arrays[array]) {
      absl::ReleasableMutexLock alone(&batch_mutexes_[batch]);
      Claims claims = AssignCopy(block, nullptr, /*give_up=*/false);
      if (claims.wants_copy) {
        std::shared_ptr<const std::byte> copy;
        {
          ZEROD_ASSIGN_OR_RETURN(const Tier::Loan loan,
                                 store_.tier().Acquire({batch, Only(array)}));
          copy = memory_.Copy({loan.blocks[array], store_.BlockBytes(batch, array)});
        }
        claims = AssignCopy(block, copy, /*give_up=*/true);
      }
      if (!claims.blocker) break;
      alone.Release();
      AwaitReader(*claims.blocker, block);
    }
  }
  return absl::OkStatus();
}

void Snapshots::AwaitReader(uint64_t id, size_t block) {
  absl::MutexLock lock(&mutex_);
  Snapshot* const snapshot = Find(id).value_or(nullptr);
  if (snapshot == nullptr || snapshot->blocks[block].unread_bytes == 0) return;
  const absl::Time now = absl::Now();
  if (!waiting_since_) waiting_since_ = now;
  // A save that is queued behind another is not the one that stalls.
  const bool is_queued =
      snapshot->is_save() && std::any_of(snapshots_.begin(), snapshots_.find(id),
                                         [](const auto& entry) { return entry.second.is_save(); });
  const absl::Time progressed = is_queued             ? now
                                : snapshot->is_save() ? last_saved_
                                                      : snapshot->last_read;
  const absl::Duration stalled = now - std::max(*waiting_since_, progressed);
  const absl::Duration held = now - *waiting_since_;
  if (held < absl::Seconds(snapshot->pin.hold_s()) &&
      stalled < absl::Seconds(snapshot->pin.stall_s())) {
    changed_.WaitWithTimeout(&mutex_, Deadline::kSlice);
    return;
  }
  snapshot->abandoned =
      Fail(kAborted, "the snapshot was given up: it had held up a step for ",
           absl::FormatDuration(absl::Trunc(held, absl::Milliseconds(100))),
           ", because it was not read in time and --memory had no room for a copy");
  snapshot->blocks = {};
  changed_.SignalAll();
  on_abandoned_(id, snapshot->abandoned);
}

}  // namespace zerod::server
