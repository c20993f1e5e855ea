// Carries out the coordinator's commands for one job on one daemon, one at a time.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "server/shard/replicator.h"
#include "server/shard/shard.h"
#include "server/state/save_room.h"
#include "zerod/v1/state.pb.h"

namespace zerod::server {

// Whether the job, after this command, can no longer go on from the state that was parked or saved.
bool OutdatesSavedState(const v1::DaemonCommand& command, bool is_journaled);

// The handler owns the job's shard, and has no thread. An error from `Hooks::check` ends a command.
class CommandHandler {
 public:
  struct Hooks {
    Shard::Tell tell;
    // Sets the shard that lanes get from now on, which may be null.
    std::function<void(std::shared_ptr<Shard>)> publish;
    std::function<absl::Status()> check;
    DialLane dial;
  };

  CommandHandler(const Resources& resources, Hooks hooks)
      : resources_(resources), hooks_(std::move(hooks)), claim_(resources.save_room) {}

  // Takes any command but DropShard. After an error the shard is lost, and the coordinator knows.
  absl::Status Execute(const v1::DaemonCommand& command);

  // Whether the shard has copies to fetch, and may fetch them now. If so, call Fill while no
  // command waits. An error from Fill loses nothing.
  bool WantsToFill() const;
  absl::Status Fill();

  // Loads a saved shard, in place of a CreateShard command, and returns its file's header.
  absl::StatusOr<v1::StoredShard> Load(const std::string& file,
                                       const std::function<absl::Status()>& check);
  // Saves a shard that another coordinator could go on with. A file that is still right is kept.
  absl::Status Save(const std::vector<v1::RecordCopy>& record,
                    const std::function<absl::Status()>& check);
  // Removes the shard's file, if it has one.
  absl::Status ForgetFile();

  const std::string& job() const { return description_.shard().job(); }
  // A sealed shard has been measured but has heard no decision, though one may be recorded. It is
  // therefore saved with its sums, and is not parked when it is loaded.
  bool is_sealed() const { return is_sealed_; }
  bool is_journaled() const { return description_.shard().is_journaled(); }
  bool is_ephemeral() const { return description_.shard().ephemeral(); }
  // Any thread may call this.
  bool has_file() const { return file_ != File::kNone; }

 private:
  enum class File { kNone, kParked, kSealed };

  absl::Status Create(const v1::DaemonCommand& command);
  // These fill in the answer, if there is one.
  absl::Status Apply(const v1::DaemonCommand& command, v1::DaemonMessage& answer);
  absl::Status ReplaceShard(v1::DaemonMessage& answer);
  absl::Status Measure(const v1::DaemonCommand& command, v1::DaemonMessage& answer);
  absl::Status AssignRoles(const v1::DaemonCommand& command);
  absl::Status Park(const v1::Stamp& stamp);
  bool Outdates(const v1::DaemonCommand& command) const;
  // These bring the replicator and the claim on the state directory in line with `description_`.
  void ResetReplicator();
  void ResetClaim();
  DaemonLane::Dialer Dialer() const { return {hooks_.dial, resources_.budget, hooks_.check}; }

  const Resources& resources_;
  const Hooks hooks_;
  SaveRoom::Claim claim_;  // for the larger of the shard and its successor
  std::shared_ptr<Shard> shard_;
  std::shared_ptr<Shard> successor_;
  v1::StoredShard description_;  // It has a stamp while the shard is parked.
  v1::CreateShard successors_description_;
  std::atomic<File> file_ = File::kNone;
  std::optional<Replicator> replicator_;
  v1::Stamp stamp_;  // of the last command that was not about a snapshot
  // Whether the attempt at that stamp is open, and no write round is.
  bool is_computing_ = false;
  bool is_sealed_ = false;
  std::optional<v1::Stamp> filling_for_;  // the AssignRoles that `filled` will answer
};

}  // namespace zerod::server
