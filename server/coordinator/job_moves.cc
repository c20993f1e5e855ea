// Moves: how chunks change their daemon, or their place within it, between two attempts.
//
// Each daemon that gains chunks first fetches copies, so until all have done so a failure changes
// nothing. Then those that gain or lose switch to their new shards. With replicas the first stage
// only makes room, and the new copies fill after the move.
#include <algorithm>

#include "common/footprint.h"
#include "common/status.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/coordinator/job.h"
#include "server/coordinator/placement/copies.h"
#include "server/coordinator/placement/gpu_limits.h"
#include "server/coordinator/placement/planner.h"
#include "server/coordinator/placement/reach.h"

namespace zerod::server {

void Job::Reconsider() {
  should_reconsider_ = true;
  move_error_ = absl::OkStatus();
  for (Trainer* member : membership_.members()) member->delays_move = absl::ZeroDuration();
  Advance();
}

void Job::MoveIfUntrained() {
  if (phase_ != Phase::kComputing || setup_.layout.trainable_elements() > 0 || !added_.Empty() ||
      !departures_.empty() || !membership_.CanAllResume() || !PlanMove()) {
    return;
  }
  for (Trainer* member : membership_.members()) {
    member->is_displaced = true;
    HeartbeatReplyTo(*member).set_is_sent_away(true);
  }
  Enter(Phase::kMoving);
  Advance();
}

void Job::TickMove(absl::Duration elapsed) {
  if (!should_reconsider_ || phase_ != Phase::kComputing) return;
  for (Trainer* member : membership_.members()) {
    if (IsWaiting(*member) || (member->delays_move += elapsed) < member->timeout) continue;
    member->delays_move = absl::ZeroDuration();
    move_error_ = Fail(absl::StatusCode::kDeadlineExceeded, "job '", name(),
                       "' moves only between two steps, but ", member->Name(),
                       " has taken none for ", absl::FormatDuration(member->timeout),
                       " (step_timeout_s); try again when it trains, or once it has closed");
  }
}

bool Job::PlanMove() {
  if (setup_.tier == v1::TIER_GPU) {
    const v1::GpuLimits before =
        std::exchange(setup_.gpu_limits, GpuLimitsOf(membership_.All(), setup_));
    should_reconsider_ |=
        !google::protobuf::util::MessageDifferencer::Equals(before, setup_.gpu_limits);
  }
  if (!should_reconsider_ || !has_weights_ || !stopping_.empty() || !record_.damage.ok())
    return false;
  should_reconsider_ = false;
  if (IsFilling(setup_.placement)) return false;  // it is reconsidered when that is done
  absl::StatusOr<Relocation> plan = Relocate();
  move_error_.Update(plan.status());
  // A move ends snapshots and waits for saves.
  should_reconsider_ = plan.ok() && plan->can_wait && readers_.has_snapshots();
  if (plan.ok() && !plan->IsEmpty() && !should_reconsider_) move_ = {*std::move(plan)};
  if (!move_) full_.clear();
  return move_.has_value();
}

absl::StatusOr<Relocation> Job::Relocate() const {
  std::vector<Candidate> offers = context_.offers(setup_);
  std::set<std::string> save_directories;
  if (const auto& periodic = cohort_.periodic_save())
    save_directories.insert(periodic->directory());
  const auto all = membership_.All();
  for (const Trainer* trainer : all) {
    if (trainer->periodic_save) save_directories.insert(trainer->periodic_save->directory());
  }
  std::optional<v1::Endpoint> unreached;
  std::erase_if(offers, [&](const Candidate& offer) {
    if (ShardOn(offer.daemon)) return false;
    const auto reaches = [&](const v1::ForcedTransport& forced) { return Reaches(forced, offer); };
    if (!reaches(last_forced_) || !std::ranges::all_of(all, reaches, &Trainer::forced_transport)) {
      unreached = offer.endpoint;
      return true;
    }
    return shunned_.contains(offer.daemon) || full_.contains(offer.daemon) ||
           !std::ranges::all_of(save_directories, [&](const std::string& directory) {
             return setup_.MayWrite(offer.checkpoint_roots, directory);
           });
  });
  absl::StatusOr<Relocation> plan =
      RelocateJob(setup_, offers, std::max<size_t>(trainers(), returning_));
  if (plan.ok() || !unreached) return plan;
  return WithUnreached(plan.status(), *unreached);
}

bool Job::RetryMove(const std::set<PeerId>& full) {
  const bool lacks_a_daemon = ShardOn(0).has_value();
  if (full.empty() || lacks_a_daemon) return false;
  full_.insert(full.begin(), full.end());
  const absl::StatusOr<Relocation> plan = Relocate();
  return plan.ok() && !plan->IsEmpty();
}

bool Job::AdvanceMove() {
  Move& move = *move_;
  if (!move.awaited.empty()) return false;
  if (move.stage == Move::Stage::kProposed && move.failure.ok()) {
    if (!readers_.MakeWay() || journal_.is_busy()) return false;
    FetchChunks();
    return true;
  }
  if (move.stage == Move::Stage::kFetching && move.failure.ok()) {
    SwitchShards();
    return true;
  }
  absl::Status error;
  if (move.failure.ok()) {
    AssignRoles();
    should_reconsider_ |= setup_.replicas() > 1 || setup_.tier == v1::TIER_GPU;
    outbox_.Note(LogLevel::kInfo, "job '", name(), "' has moved, and is on ", setup_.shards.size(),
                 setup_.shards.size() == 1 ? " daemon" : " daemons");
  } else if (move.stage == Move::Stage::kSwitching) {
    LoseState(Annotate(move.failure, "job '" + name() + "' lost a part as it moved"));
    return false;
  } else {
    error = Annotate(move.failure, "job '" + name() + "' cannot move");
    outbox_.Note(LogLevel::kWarning, error.message());
    if (move.stage == Move::Stage::kFetching) UndoMove();
  }
  const std::set<PeerId> full = std::move(move.full);
  move_.reset();  // first, since it claims room
  if (RetryMove(full)) {
    should_reconsider_ = true;
  } else {
    full_.clear();
    if (!error.ok()) move_error_ = error;
  }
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
  const auto create = CreateCommand(next);
  *create->mutable_create_shard()->mutable_donors() = setup_.placement;
  for (uint32_t index = 0; index < next.shards.size(); ++index) {
    const PeerId daemon = next.shards[index].daemon;
    if (!move_->plan.changed.contains(daemon)) continue;
    move_->awaited.insert(daemon);
    CreateShard(next, index, create);
  }
}

void Job::SwitchShards() {
  readers_.EndSnapshots(Fail(absl::StatusCode::kAborted, "job '", name(), "' has moved"));
  const JobSetup before = std::exchange(setup_, move_->plan.next);
  has_new_setup_ = true;
  move_->stage = Move::Stage::kSwitching;
  record_.stamp.set_term(record_.stamp.term() + 1);
  for (const JobSetup::Shard& shard : before.shards) {
    if (!move_->plan.changed.contains(shard.daemon)) continue;
    ShardOn(shard.daemon) ? void(move_->awaited.insert(shard.daemon))
                          : void(ToDaemon(shard.daemon).mutable_drop_shard());
  }
  v1::DaemonCommand command;
  command.mutable_replace_shard()->set_commit(true);
  Announce(std::move(command));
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
    ShardOn(daemon) ? void(command.mutable_replace_shard()) : void(command.mutable_drop_shard());
  }
}

}  // namespace zerod::server
