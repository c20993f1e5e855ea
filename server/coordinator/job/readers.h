// One job's snapshots, and the readers and saves that they are for.
//
//   a reader's:  pinning -> pinned
//   a save's:    pinning -> pinned -> writing -> publishing
//
// Saves are pinned at once, and written one at a time in that order, so `latest` never goes back.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/coordinator/job/save_history.h"
#include "server/coordinator/outbox.h"
#include "zerod/v1/admin.pb.h"
#include "zerod/v1/reader.pb.h"

namespace zerod::server {

// The job must call Advance after each event.
class Readers {
 public:
  // `new_id` makes the ids of saves.
  Readers(const JobSetup& setup, const JobState& state, SaveHistory& history, const NewId& new_id,
          Outbox& outbox)
      : setup_(setup), state_(state), history_(history), new_id_(new_id), outbox_(outbox) {}

  // `open` must have passed CheckOpenRead. On an error the peer is not added.
  absl::Status Open(PeerId peer, const v1::OpenRead& open);
  bool Has(PeerId peer) const { return readers_.contains(peer); }
  void OnReader(PeerId peer, const v1::ReaderMessage& message);
  void OnShard(size_t shard, const v1::SnapshotReport& report);
  void Lose(PeerId peer, const absl::Status& why);
  void Tick(absl::Duration elapsed);
  // Call this before the shards are replaced. Readers that have no snapshot yet go on waiting.
  void EndSnapshots(const absl::Status& why);
  // Returns true once no save is under way. A move or an amendment calls it after each event while
  // it waits. Saves that would keep it waiting for too long are aborted.
  bool TryEndSaves();
  // Ends every reader and save, before the shards are dropped.
  void End(const absl::Status& why);

  // The job `is_readable` if every tensor has values, no shard is lost or stopping, and it is not
  // being written, amended, moved or suspended.
  void Advance(bool is_readable);
  // No snapshot may hold a step up for so long that it times out.
  void SetStepTimeout(absl::Duration timeout) { step_timeout_ = timeout; }

  // Refuses a directory that the job's daemons may not write.
  absl::Status CheckPeriodic(const v1::PeriodicSave& periodic) const;
  // Call this after each step. A job that `has_lost_checkpoint` is saved at once. The save
  // is written meanwhile, but if it `awaits_state`, it is published only after StopAwaitingState.
  void SaveIfDue(const std::optional<v1::PeriodicSave>& periodic, bool has_lost_checkpoint,
                 bool awaits_state);
  // A save that was waiting takes the client state that the job now has for its step.
  void StopAwaitingState();

  // Counts the Publish commands that have been sent.
  uint64_t publications() const { return publications_; }

  bool saving() const { return FirstSave().has_value(); }
  bool has_snapshots() const { return !snapshots_.empty(); }
  void Describe(v1::JobStatus& status) const;

 private:
  enum class Phase { kPinning, kPinned, kWriting, kPublishing };

  struct Reader {
    v1::OpenRead open;
    uint64_t snapshot = 0;  // 0 until the job is readable
    absl::Duration silent;
    absl::Duration waited;
    bool awaits_turn = false;  // Its Pinned is held back until its save is the first.
  };
  struct Snapshot {
    // Returns the reader that does the work of the present phase, unless the daemons do.
    std::optional<PeerId> worker() const {
      if (!save) return std::nullopt;
      return phase == Phase::kPublishing ? save->publisher() : save->client;
    }

    Phase phase = Phase::kPinning;
    v1::Stamp stamp;
    std::set<size_t> awaited;  // shards, or 0 for a client that writes
    std::optional<Save> save;
  };

  absl::Status Begin(PeerId peer, Reader& reader);
  absl::StatusOr<uint64_t> Pin(v1::Pin::Contents contents);
  void OnReport(uint64_t id, size_t part, const v1::SnapshotReport& report);
  void SendPinned(PeerId peer, uint64_t id);
  // Releases the snapshot, and tells its readers.
  void Finish(uint64_t id, const absl::Status& status);
  void Dismiss(PeerId peer, const absl::Status& why);
  std::vector<PeerId> ReadersOf(uint64_t id) const;
  v1::ReaderEvent& To(PeerId peer);
  void ToShard(size_t shard, const v1::SnapshotCommand& command);

  void TickSaves(absl::Duration elapsed);
  absl::Status StallOf(const Snapshot& snapshot) const;
  size_t CountSaves() const;
  absl::Status BeginSave(PeerId peer, Reader& reader);
  absl::StatusOr<uint64_t> NewSave(const v1::Save& ask);
  void AdvanceSave(uint64_t id, Snapshot& snapshot);
  void Command(Snapshot& snapshot, size_t part, const v1::SnapshotCommand& command);
  void SendSaved(PeerId peer, const std::string& path, const absl::Status& status);
  // Returns the first shard whose daemon may not write that directory.
  std::optional<size_t> ShardWithoutRoot(const std::string& directory) const;
  // Returns the oldest save, which is the one that is being written.
  std::optional<uint64_t> FirstSave() const;
  void FillProgress(v1::HeartbeatReply& reply) const;

  const JobSetup& setup_;
  const JobState& state_;
  SaveHistory& history_;
  const NewId& new_id_;
  Outbox& outbox_;
  absl::Duration step_timeout_ = absl::InfiniteDuration();
  std::map<PeerId, Reader> readers_;
  std::map<uint64_t, Snapshot> snapshots_;
  uint64_t last_id_ = 0;
  // How long TryEndSaves has been returning false, and whether it has since the last tick.
  absl::Duration blocking_for_;
  bool is_blocking_ = false;
  uint64_t publications_ = 0;
};

}  // namespace zerod::server
