// Carries out the coordinator's commands for one job on one daemon, one at a time.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "server/shard/migration.h"
#include "server/shard/replicator.h"
#include "server/shard/shard.h"
#include "server/state/save_room.h"
#include "server/state/state_directory.h"

namespace zerod::server {

// Whether, after this command, the job can no longer go on from the state that it was parked with.
bool MovesOn(const v1::DaemonCommand& command, bool is_journaled);

// It has no thread of its own. `Hooks::check` may end a long command.
class ShardKeeper {
 public:
  struct Hooks {
    Shard::Tell tell;
    // Lanes are to get this shard from now on; null if there is none.
    std::function<void(std::shared_ptr<Shard>)> publish;
    std::function<absl::Status()> check;
    DialLane dial;
  };

  // `state` may be null. It and `resources` outlive the keeper.
  ShardKeeper(const Resources& resources, const StateDirectory* state, Hooks hooks)
      : resources_(resources),
        state_(state),
        hooks_(std::move(hooks)),
        claim_(resources.save_room) {}

  // Any but DropShard. After an error the shard is lost, and the coordinator has been told.
  absl::Status Execute(const v1::DaemonCommand& command);

  // Whether it has copies to fetch, and now is a time for that. If so, call Fill while no command
  // waits. An error loses nothing.
  bool WantsToFill() const;
  absl::Status Fill();

  // In place of CreateShard: takes up a saved shard, and returns its stamp.
  absl::StatusOr<v1::Stamp> Load(const std::string& file);
  // The parts of the job's record that were saved with it, once.
  std::vector<v1::RecordCopy> TakeLoadedRecord() { return std::exchange(loaded_record_, {}); }
  // For a shard that is of use to another coordinator. A file that is still right is kept.
  absl::Status Save(const std::vector<v1::RecordCopy>& record,
                    const std::function<absl::Status()>& check);
  // The file, if any, is of no more use.
  absl::Status ForgetFile();

  const std::string& job() const { return description_.shard().job(); }
  // It has been measured, and has heard no decision: one may be on record. So it is saved with its
  // sums, and is not parked when it is loaded.
  bool is_sealed() const { return is_sealed_; }
  bool is_journaled() const { return description_.shard().is_journaled(); }
  bool is_ephemeral() const { return description_.shard().ephemeral(); }
  // Any thread may ask.
  bool has_file() const { return file_ != File::kNone; }

 private:
  enum class File { kNone, kParked, kSealed };

  absl::Status Create(const v1::DaemonCommand& command);
  // These fill in the answer, if there is one.
  absl::Status Apply(const v1::DaemonCommand& command, v1::DaemonMessage& answer);
  absl::Status Succeed(v1::DaemonMessage& answer);
  absl::Status Measure(const v1::DaemonCommand& command, v1::DaemonMessage& answer);
  absl::Status AssignRoles(const v1::DaemonCommand& command);
  absl::Status Park(const v1::Stamp& stamp);
  bool Outdates(const v1::DaemonCommand& command) const;
  // Both are for the shard as it is described now.
  void ResetReplicator();
  void ResetClaim();

  const Resources& resources_;
  const StateDirectory* const state_;
  const Hooks hooks_;
  SaveRoom::Claim claim_;  // for the larger of the shard and its successor
  std::shared_ptr<Shard> shard_;
  std::shared_ptr<Shard> successor_;
  v1::StoredShard description_;  // it has a stamp while the shard is parked
  v1::CreateShard successors_description_;
  std::vector<v1::RecordCopy> loaded_record_;
  std::atomic<File> file_ = File::kNone;
  std::optional<Replicator> replicator_;
  v1::Stamp stamp_;  // of the last command, but for those about snapshots
  // The attempt at that stamp is open, and nobody writes.
  bool is_computing_ = false;
  bool is_sealed_ = false;
  std::optional<v1::Stamp> filling_for_;  // the AssignRoles that awaits `filled`
};

}  // namespace zerod::server
