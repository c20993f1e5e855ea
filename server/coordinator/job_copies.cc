// How a job with replicas gets over the loss of a shard, and gets its copies back.
//
// Its trainers are sent away, as for a suspension, and an undecided attempt is void. Once whatever
// was under way has ended, backups are promoted. A move then makes room for new copies, and these
// fill while the job trains on.
#include <algorithm>

#include "common/messages.h"
#include "common/status.h"
#include "server/coordinator/job.h"
#include "server/coordinator/placement/copies.h"

namespace zerod::server {
namespace {

// Between tries to add the copies that a job lacks: room may have come free.
constexpr int kLeasesBetweenRebuilds = 6;

}  // namespace

bool Job::HasLostShard() const {
  return std::ranges::any_of(setup_.shards, &JobSetup::Shard::is_lost);
}

bool Job::CanSpare(size_t shard) {
  const bool was_lost = std::exchange(setup_.shards[shard].is_lost, true);
  const bool is_covered = FewestCopies(setup_) > 0;
  setup_.shards[shard].is_lost = was_lost;
  return has_weights_ && is_covered;
}

void Job::LoseShard(size_t shard, const absl::Status& why) {
  if (!CanSpare(shard)) return LoseState(why);
  const PeerId daemon = std::exchange(setup_.shards[shard].daemon, 0);
  setup_.shards[shard].is_lost = true;
  has_new_setup_ = true;
  ++failovers_;
  if (daemon != 0) ToDaemon(daemon).mutable_drop_shard();
  awaited_shards_.erase(shard);
  unforwarded_.clear();
  unfilled_.clear();
  stopping_.erase(daemon);
  journal_.Excuse(setup_.DaemonId(shard));
  if (move_) move_->awaited.erase(daemon);
  outbox_.Note(LogLevel::kWarning, why.message(), "; its other copies take over at step ",
               record_.progress.step());
  SendMembersAway(Unavailable(why.message(), "; it has other copies"));
}

void Job::Regroup() {
  if (HasLostShard()) {
    setup_ = WithoutLost(std::move(setup_));
    has_new_setup_ = true;
    should_reconsider_ = true;
  }
  RaiseStamp();
  AssignRoles();
  v1::DaemonCommand command = RosterCommand({});
  command.set_confirm(setup_.is_journaled);
  if (setup_.is_journaled) journal_.AwaitWaking(record_.stamp, setup_.placement);
  ToShards(std::move(command));
}

void Job::AssignRoles() {
  if (setup_.replicas() == 1) return;
  roles_stamp_ = record_.stamp;
  unfilled_.clear();
  for (const v1::Placement::Range& range : setup_.placement.ranges()) {
    unfilled_.insert(range.filling().begin(), range.filling().end());
  }
  for (uint32_t shard = 0; shard < setup_.shards.size(); ++shard) {
    if (setup_.shards[shard].is_lost) continue;
    v1::AssignRoles& assign_roles = *ToDaemon(setup_.shards[shard].daemon).mutable_assign_roles();
    *assign_roles.mutable_placement() = setup_.placement;
    assign_roles.set_daemon(shard);
  }
  if (HasLostShard()) unfilled_.clear();
}

void Job::OnFilled(size_t shard, const v1::Stamp& stamp) {
  // In these phases another placement is on its way, and the fill starts again with it.
  if (phase_ == Phase::kAmending && amendment_->stage == Amendment::Stage::kMoving) return;
  if (phase_ == Phase::kSuspended || !SameStamp(stamp, roles_stamp_)) return;
  if (unfilled_.erase(shard) == 0 || !unfilled_.empty()) return;
  FinishFill(setup_.placement);
  has_new_setup_ = true;
  should_reconsider_ = true;
  AssignRoles();
  outbox_.Note(LogLevel::kInfo, "job '", name(), "': its new copies are whole, and each chunk has ",
               FewestCopies(setup_));
}

void Job::TickCopies(absl::Duration elapsed) {
  if (phase_ == Phase::kMeasuring) {
    for (auto& [shard, trouble] : unforwarded_) {
      if (!std::exchange(trouble.is_due, false)) continue;
      *ToDaemon(setup_.shards[shard].daemon).mutable_measure() = scrubber_.measure();
    }
  }
  if (setup_.replicas() == 1) return;
  if ((since_rebuild_ += elapsed) < kLeasesBetweenRebuilds * setup_.leases.lease) return;
  since_rebuild_ = absl::ZeroDuration();
  should_reconsider_ |= FewestCopies(setup_) < setup_.replicas();
}

void Job::DescribeCopies(v1::JobStatus& status) const {
  status.set_replicas(setup_.replicas());
  status.set_copies(FewestCopies(setup_, /*must_be_present=*/true));
  status.set_failovers(failovers_);
  status.set_checksum_mismatches(scrubber_.mismatches());
  for (const v1::Placement::Range& range : setup_.placement.ranges()) {
    for (const auto* list : {&range.backups(), &range.filling()}) {
      for (const uint32_t index : *list) {
        v1::ShardStatus& shard = *status.mutable_shards(static_cast<int>(index));
        shard.set_backup_chunks(shard.backup_chunks() + range.chunks());
        if (list == &range.filling())
          shard.set_filling_chunks(shard.filling_chunks() + range.chunks());
      }
    }
  }
}

}  // namespace zerod::server
