// Moves: how chunks change their daemon between two attempts.
//
// Each daemon that gains chunks first fetches copies, so until all have done so a failure changes
// nothing. Then those that gain or lose switch to their new shards.
#include <algorithm>

#include "common/checkpoint/names.h"
#include "common/footprint.h"
#include "common/status.h"
#include "server/coordinator/job.h"

namespace zerod::server {

void Job::Reconsider() {
  should_reconsider_ = true;
  move_error_ = absl::OkStatus();
  Advance();
}

bool Job::PlanMove() {
  if (!has_weights_ || !stopping_.empty() || !std::exchange(should_reconsider_, false))
    return false;
  std::vector<Offer> offers = context_.offers(setup_);
  std::erase_if(offers, [&](const Offer& offer) {
    return periodic_save_ && !ShardOn(offer.daemon) &&
           !setup_.MayWrite(offer.checkpoint_roots, periodic_save_->directory());
  });
  absl::StatusOr<Relocation> plan = Rebalance(setup_, offers, StagingBytes(trainers()));
  move_error_.Update(plan.status());
  if (plan.ok() && !plan->changed.empty()) move_ = {*std::move(plan)};
  return move_.has_value();
}

bool Job::AdvanceMove() {
  Move& move = *move_;
  if (!move.awaited.empty()) return false;
  if (move.stage == Move::Stage::kProposed && move.failure.ok()) {
    if (readers_.saving()) return false;
    FetchChunks();
    return true;
  }
  if (move.stage == Move::Stage::kFetching && move.failure.ok()) {
    SwitchShards();
    return true;
  }
  if (move.failure.ok()) {
    outbox_.Note(LogLevel::kInfo, "job '", name(), "' has moved, and is on ", setup_.shards.size(),
                 setup_.shards.size() == 1 ? " daemon" : " daemons");
  } else if (move.stage == Move::Stage::kSwitching) {
    LoseState(Annotate(move.failure, "job '" + name() + "' lost a part as it moved"));
    return false;
  } else {
    move_error_ = Annotate(move.failure, "job '" + name() + "' cannot move");
    outbox_.Note(LogLevel::kWarning, move_error_.message());
    if (move.stage == Move::Stage::kFetching) UndoMove();
  }
  move_.reset();
  if (!membership_.members().empty()) {
    OpenAttempt();
    return true;
  }
  record_.stamp.set_attempt(record_.stamp.attempt() + 1);
  doom_.reset();
  SendRoster();
  Enter(Phase::kGathering);
  return true;
}

void Job::FetchChunks() {
  move_->stage = Move::Stage::kFetching;
  record_.stamp.set_term(record_.stamp.term() + 1);
  SendRoster();
  const JobSetup& next = move_->plan.next;
  for (uint32_t index = 0; index < next.shards.size(); ++index) {
    const PeerId daemon = next.shards[index].daemon;
    if (!move_->plan.changed.contains(daemon)) continue;
    v1::DaemonCommand command = CreateCommand(next, index);
    *command.mutable_create_shard()->mutable_donors() = setup_.placement;
    move_->awaited.insert(daemon);
    outbox_.to_daemons.emplace_back(daemon, std::move(command));
  }
}

void Job::SwitchShards() {
  readers_.EndSnapshots(Fail(absl::StatusCode::kAborted, "job '", name(), "' has moved"));
  const JobSetup before = std::exchange(setup_, move_->plan.next);
  move_->stage = Move::Stage::kSwitching;
  for (const JobSetup::Shard& shard : before.shards) {
    if (!move_->plan.changed.contains(shard.daemon)) continue;
    v1::DaemonCommand& command = ToDaemon(shard.daemon);
    if (ShardOn(shard.daemon)) {
      command.mutable_succession()->set_goes_ahead(true);
      move_->awaited.insert(shard.daemon);
    } else {
      command.mutable_drop_shard();
    }
  }
}

bool Job::LoseTaker(PeerId daemon, const absl::Status& why) {
  if (!move_ || move_->stage == Move::Stage::kSwitching || !move_->plan.changed.contains(daemon)) {
    return false;
  }
  move_->awaited.erase(daemon);
  move_->failure.Update(why);
  return true;
}

bool Job::AbortMove(const absl::Status& why) {
  if (!move_ || move_->stage == Move::Stage::kSwitching) return false;
  move_->failure.Update(why);
  move_->awaited.clear();
  return true;
}

void Job::UndoMove() {
  for (const PeerId daemon : move_->plan.changed) {
    v1::DaemonCommand& command = ToDaemon(daemon);
    ShardOn(daemon) ? void(command.mutable_succession()) : void(command.mutable_drop_shard());
  }
}

}  // namespace zerod::server
