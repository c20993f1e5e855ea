// Carries out the coordinator's commands for one job on one daemon, one at a time.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "server/shard/migration.h"
#include "server/shard/shard.h"
#include "server/state/state_directory.h"

namespace zerod::server {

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
      : resources_(resources), state_(state), hooks_(std::move(hooks)) {}

  // Any but DropShard. After an error the shard is lost, and the coordinator has been told.
  absl::Status Execute(const v1::DaemonCommand& command);

  // In place of CreateShard: takes up a parked shard, and returns its stamp.
  absl::StatusOr<v1::Stamp> Load(const std::string& file);
  // If the shard is parked, and not in the state directory yet.
  absl::Status Save(const std::function<absl::Status()>& check);
  // The file, if any, is of no more use.
  absl::Status ForgetFile();

 private:
  absl::Status Create(const v1::DaemonCommand& command);
  // Fills in the answer, if there is one.
  absl::Status Apply(const v1::DaemonCommand& command, v1::DaemonMessage& answer);

  const Resources& resources_;
  const StateDirectory* const state_;
  const Hooks hooks_;
  std::shared_ptr<Shard> shard_;
  std::shared_ptr<Shard> successor_;
  v1::StoredShard description_;  // it has a stamp while the shard is parked
  v1::CreateShard successors_description_;
  bool has_file_ = false;
};

}  // namespace zerod::server
