#include "server/coordinator/job/reconfiguration.h"

#include <utility>

#include "common/messages.h"
#include "common/status.h"

namespace zerod::server {

void Reconfiguration::Begin(Purpose& purpose, Plan plan) {
  open_ = Open{&purpose, std::move(plan)};
}

absl::StatusOr<Reconfiguration::Progress> Reconfiguration::Advance() {
  if (is_switching()) ZEROD_RETURN_IF_ERROR(open_->failure);
  if (awaits_daemons()) return Progress::kWaiting;
  if (open_->failure.ok() && open_->stage == Stage::kProposed) {
    if (!readers_.TryEndSaves() || shards_.journal().is_busy()) return Progress::kWaiting;
    Prepare();
    return Progress::kAdvanced;
  }
  if (open_->failure.ok() && open_->stage == Stage::kPreparing) {
    Switch();
    return Progress::kAdvanced;
  }
  open_->failure.ok() ? shards_.AssignRoles() : Undo();
  // This one is closed before Finish, since its plan claims room that the next one may need.
  const Open closed = *std::exchange(open_, std::nullopt);
  closed.purpose->Finish(closed.failure, closed.full);
  return Progress::kFinished;
}

void Reconfiguration::Prepare() {
  Plan& plan = open_->plan;
  if (open_->failure = open_->purpose->Prepare(plan); !open_->failure.ok()) return;
  open_->stage = Stage::kPreparing;
  for (const JobSetup::Shard& shard : plan.next.shards) {
    if (plan.daemons.contains(shard.daemon)) open_->awaited.insert(shard.daemon);
  }
  shards_.Create(plan.next, plan.daemons, std::move(plan.create));
}

void Reconfiguration::Switch() {
  const Plan& plan = open_->plan;
  open_->stage = Stage::kSwitching;
  open_->purpose->Switch(plan.next);
  const std::vector<JobSetup::Shard> before = shards_.setup().shards;
  shards_.Replace(plan.next);
  for (const JobSetup::Shard& shard : before) {
    if (!plan.daemons.contains(shard.daemon)) continue;
    if (shards_.setup().ShardOn(shard.daemon)) {
      open_->awaited.insert(shard.daemon);
    } else {
      shards_.To(shard.daemon).mutable_drop_shard();
    }
  }
  v1::DaemonCommand command;
  command.mutable_replace_shard()->set_commit(true);
  shards_.Announce(std::move(command));
}

void Reconfiguration::OnShardCreated(PeerId daemon, const v1::ShardCreated& created) {
  open_->awaited.erase(daemon);
  const absl::Status status = FromProto(created.error());
  if (absl::IsResourceExhausted(status) && !shards_.setup().ShardOn(daemon))
    open_->full.insert(daemon);
  const JobSetup& next = open_->plan.next;
  open_->failure.Update(Annotate(status, next.DaemonName(*next.ShardOn(daemon))));
}

void Reconfiguration::Fail(const absl::Status& why) {
  if (open_ && !is_switching()) open_->failure.Update(why);
}

bool Reconfiguration::Abort(const absl::Status& why) {
  if (!open_ || is_switching()) return false;
  open_->failure.Update(why);
  open_->awaited.clear();
  return true;
}

bool Reconfiguration::LoseRecipient(PeerId daemon, const absl::Status& why) {
  if (!open_ || is_switching() || !open_->plan.daemons.contains(daemon)) return false;
  open_->failure.Update(why);
  open_->awaited.erase(daemon);
  return true;
}

void Reconfiguration::StopAwaiting(PeerId daemon) {
  if (open_) open_->awaited.erase(daemon);
}

void Reconfiguration::Undo() {
  if (!open_ || open_->stage != Stage::kPreparing) return;
  for (const PeerId daemon : open_->plan.daemons) {
    v1::DaemonCommand& command = shards_.To(daemon);
    shards_.setup().ShardOn(daemon) ? void(command.mutable_replace_shard())
                                    : void(command.mutable_drop_shard());
  }
}

}  // namespace zerod::server
