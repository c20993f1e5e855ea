// One job's snapshots, and the readers and saves that they are for.
//
//   a reader's:  pinning -> pinned
//   a save's:    pinning -> pinned -> writing -> publishing
//
// Saves are pinned at once, and written one at a time in that order, so `latest` never goes back.
// readers.cc takes the events, and readers_saves.cc has what only saves need.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/outbox.h"
#include "zerod/v1/admin.pb.h"
#include "zerod/v1/reader.pb.h"

namespace zerod::server {

// The job calls Advance after each event.
class Readers {
 public:
  // `new_id` makes the ids of saves.
  Readers(const JobSetup& setup, const JobRecord& record, std::function<std::string()> new_id,
          Outbox& outbox)
      : setup_(setup), record_(record), new_id_(std::move(new_id)), outbox_(outbox) {}

  // `open` has passed CheckOpenRead. On an error the peer is not a reader.
  absl::Status Open(PeerId peer, const v1::OpenRead& open);
  bool Has(PeerId peer) const { return readers_.contains(peer); }
  void OnReader(PeerId peer, const v1::ReaderMessage& message);
  void OnShard(size_t shard, const v1::SnapshotReport& report);
  void Lose(PeerId peer, const absl::Status& why);
  void Tick(absl::Duration elapsed);
  // The shards are being replaced. Readers that have no snapshot yet go on waiting.
  void EndSnapshots(const absl::Status& why);
  // Whether no save is under way. A move or an amendment asks after each event, for as long as it
  // waits for that. Saves that would keep it waiting for too long are given up.
  bool MakeWay();
  // The shards are being dropped.
  void End(const absl::Status& why);

  // So that a reader of an earlier coordinator's snapshot never reaches one of this one's.
  void NumberAfter(uint64_t id) { last_id_ = id; }

  // The job is `whole` if every tensor has values, no shard is lost or stopping, and it is not
  // being written, amended, moved or suspended.
  void Advance(bool whole);
  // No snapshot may hold a step up for so long that it times out.
  void SetStepTimeout(absl::Duration timeout) { step_timeout_ = timeout; }

  // Refuses a directory that the job's daemons may not write.
  absl::Status CheckPeriodic(const v1::PeriodicSave& periodic) const;
  // Of the step that was just decided.
  void SavePeriodic(const v1::PeriodicSave& periodic);
  // The job can no longer go back to its checkpoint, so a periodic save is due at its next step.
  void NoteCheckpointLost() { has_lost_checkpoint_ = true; }
  // Whether that was noted since the last call.
  bool TakeCheckpointLost() { return std::exchange(has_lost_checkpoint_, false); }
  // A periodic save's failure, or that of its pruning, once.
  std::string TakeWarning() { return std::exchange(warning_, {}); }
  // It is no concern of a new launch.
  void ForgetPeriodicError() { last_periodic_ = absl::OkStatus(); }

  // The whole checkpoint that was published since the last call, if any.
  std::optional<std::string> TakeRestorable() { return std::exchange(restorable_, std::nullopt); }
  // How many checkpoints.
  uint64_t published() const { return published_; }

  // How many it has asked to be published.
  uint64_t publications() const { return publications_; }

  bool saving() const;
  bool has_snapshots() const { return !snapshots_.empty(); }
  void Describe(v1::JobStatus& status) const;

 private:
  // A writer is slowed by its disk, where a reader that reads nothing has likely stopped.
  static constexpr absl::Duration kWriterStall = absl::Minutes(1);

  enum class Phase { kPinning, kPinned, kWriting, kPublishing };

  struct Reader {
    v1::OpenRead open;
    uint64_t snapshot = 0;  // 0 until the job is whole
    absl::Duration silent;
    absl::Duration waited;
  };
  // What decides whether two requests are for the same save.
  struct Request {
    bool SameCheckpoint(const Request& other) const;
    // Whether it has all that `other` asks for.
    bool Covers(const Request& other) const;

    uint64_t term = 0;
    uint64_t admissions = 0;  // a newcomer is no late rank of an earlier save
    uint64_t step = 0;
    std::string path;
    uint64_t disk = 0;
    bool without_frozen = false;
    bool latest = false;
    std::set<uint64_t> members;
    uint64_t states_hash = 0;  // of the lowest one's
  };
  struct Save {
    Request request;
    v1::Publish publish;
    bool replace = true;
    bool was_due = false;  // it began as a periodic one
    // The reader that writes it, if the daemons may not.
    std::optional<PeerId> client;
    bool latest_was_set = false;  // by the save that this one repeats; it may have moved on since
    // The member whose states are still to come, and the one that has been asked for its own.
    std::optional<PeerId> states_owner;
    std::optional<PeerId> states_asked;
    std::vector<uint64_t> written_bytes;
    absl::Duration stalled;
  };
  struct Snapshot {
    Phase phase = Phase::kPinning;
    v1::Stamp stamp;
    uint64_t step = 0;
    std::set<size_t> awaited;  // shards; or part 0, for a client
    std::optional<Save> save;
  };

  // readers.cc
  absl::Status Begin(PeerId peer, Reader& reader);
  absl::StatusOr<uint64_t> Pin(v1::Pin::Contents contents);
  void OnReport(uint64_t id, size_t part, const v1::SnapshotReport& report);
  void SendPinned(PeerId peer, uint64_t id);
  // Releases it, and tells its readers.
  void Finish(uint64_t id, const absl::Status& status);
  void Dismiss(PeerId peer, const absl::Status& why);
  std::vector<PeerId> ReadersOf(uint64_t id) const;
  v1::ReaderEvent& To(PeerId peer);
  void ToShard(size_t shard, const v1::SnapshotCommand& command);

  // readers_saves.cc
  void TickSaves(absl::Duration elapsed);
  absl::Status StallOf(const Snapshot& snapshot) const;
  // Nodes that each save to their own disk may be many more than the saves that a job can have.
  bool MustAwaitRoom(const v1::Save& ask) const;
  absl::Status BeginSave(PeerId peer, Reader& reader);
  absl::StatusOr<uint64_t> NewSave(const v1::Save& ask);
  Request RequestOf(const v1::Save& ask) const;
  static void Join(Save& save, PeerId peer, const v1::Save& ask);
  void AskForStates(Save& save);
  static void TakeStates(Save& save, PeerId peer, const v1::States& states);
  void AdvanceSave(uint64_t id, Snapshot& snapshot);
  void Command(Snapshot& snapshot, size_t part, const v1::SnapshotCommand& command);
  void RecordPruning(const std::string& trouble);
  void RecordSave(const Save& save, const absl::Status& status);
  void SendSaved(PeerId peer, const std::string& path, const absl::Status& status);
  // The first that may not write there.
  std::optional<size_t> ShardWithoutRoot(const std::string& directory) const;
  // The one whose turn it is.
  std::optional<uint64_t> FirstSave() const;
  void FillProgress(v1::HeartbeatReply& reply) const;

  const JobSetup& setup_;
  const JobRecord& record_;
  const std::function<std::string()> new_id_;
  Outbox& outbox_;
  absl::Duration step_timeout_ = absl::InfiniteDuration();
  std::map<PeerId, Reader> readers_;
  std::map<uint64_t, Snapshot> snapshots_;
  uint64_t last_id_ = 0;
  // For how long MakeWay has been refusing, and whether it has since the last tick.
  absl::Duration in_the_way_for_;
  bool is_in_the_way_ = false;

  // The latest saves that members asked for, and how each ended, for members that ask later.
  std::deque<std::pair<Request, absl::Status>> recent_;
  std::string last_checkpoint_;
  uint64_t publications_ = 0;
  uint64_t published_ = 0;
  std::optional<std::string> restorable_;
  bool has_lost_checkpoint_ = false;
  absl::Status last_save_;
  absl::Status last_periodic_;
  std::string warning_;
  std::string prune_warning_;
};

}  // namespace zerod::server
