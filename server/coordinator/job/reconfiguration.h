// Replaces a job's shards between two attempts, to change its tensors or to move its chunks.
//
//   proposed -> preparing -> switching
//
// While preparing, each daemon that is concerned builds its new shard beside the old one, so a
// failure changes nothing. Then all switch, and from there on a failure loses the job's state.
#pragma once

#include <optional>
#include <set>

#include "absl/status/statusor.h"
#include "server/coordinator/job/readers.h"
#include "server/coordinator/job/shard_set.h"

namespace zerod::server {

class Reconfiguration {
 public:
  struct Plan {
    JobSetup next;
    std::set<PeerId> daemons;  // those whose shard is built, replaced or dropped
    v1::CreateShard create;    // where the new shards' values come from
  };

  // A purpose holds what an amendment and a move do differently.
  class Purpose {
   public:
    virtual ~Purpose() = default;
    // Completes the plan. It is called once no save is under way and the journal is not busy.
    virtual absl::Status Prepare(Plan& plan) = 0;
    // Ends the snapshots and raises the term, just before the old shards go.
    virtual void Switch(const JobSetup& next) = 0;
    // On an error the job is as it was. The `full` daemons had no shard, and lacked room for one.
    virtual void Finish(const absl::Status& status, const std::set<PeerId>& full) = 0;
  };

  enum class Progress { kWaiting, kAdvanced, kFinished };

  Reconfiguration(ShardSet& shards, Readers& readers) : shards_(shards), readers_(readers) {}

  // No reconfiguration may be under way. `purpose` must outlive this one.
  void Begin(Purpose& purpose, Plan plan = {});
  // Goes on to the next stage if that is due. After an error the job's state is lost.
  absl::StatusOr<Progress> Advance();
  // Awaits(daemon) must be true.
  void OnShardCreated(PeerId daemon, const v1::ShardCreated& created);

  // These three do nothing once the shards are switching. Fail lets the daemons answer first.
  void Fail(const absl::Status& why);
  // Abort does not wait for them, so the caller must raise the attempt before the next Begin.
  bool Abort(const absl::Status& why);
  // Fails the reconfiguration, and returns true, if that daemon was to get its first shard.
  bool LoseRecipient(PeerId daemon, const absl::Status& why);

  void StopAwaiting(PeerId daemon);
  // Frees what the daemons have built, unless they are switching to it.
  void Undo();

  // Returns the setup that the job is about to get, or null.
  const JobSetup* next() const { return open_ ? &open_->plan.next : nullptr; }
  bool Awaits(PeerId daemon) const { return open_ && open_->awaited.contains(daemon); }
  bool awaits_daemons() const { return open_ && !open_->awaited.empty(); }
  bool is_switching() const { return open_ && open_->stage == Stage::kSwitching; }

 private:
  enum class Stage { kProposed, kPreparing, kSwitching };

  struct Open {
    Purpose* purpose = nullptr;
    Plan plan;
    Stage stage = Stage::kProposed;
    std::set<PeerId> awaited = {};
    std::set<PeerId> full = {};
    absl::Status failure = {};
  };

  void Prepare();
  void Switch();

  ShardSet& shards_;
  Readers& readers_;
  std::optional<Open> open_;
};

}  // namespace zerod::server
