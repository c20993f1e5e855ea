#include "server/coordinator/job/recovery.h"

#include <algorithm>
#include <utility>

#include "common/hash.h"
#include "common/status.h"
#include "server/coordinator/placement/copies.h"

namespace zerod::server {
namespace {

// How long a running job waits for a daemon that it cannot do without, after the coordinator has
// changed.
constexpr int kLeasesOfAbsence = 3;

}  // namespace

void Recovery::AddDeparture(Departure departure) {
  if (!IsDeparting(departure.daemon)) departures_.push_back(std::move(departure));
}

bool Recovery::IsDeparting(PeerId daemon) const {
  return std::ranges::count(departures_, daemon, &Departure::daemon) > 0;
}

bool Recovery::TakeDueDeparture() {
  const auto due = std::ranges::find_if(departures_, [&](const Departure& each) {
    return each.patience <= absl::ZeroDuration() || !membership_.IsStepHeld();
  });
  if (due == departures_.end()) return false;
  const Departure departure = std::move(*due);
  departures_.erase(due);
  has_resigned_ |= departure.resigns;
  for (const Trainer* member : membership_.members())
    membership_.Notify(*member).set_is_sent_away(true);
  departure.awaited ? SuspendFor(*departure.awaited, departure.why)
                    : SendMembersAway(departure.why);
  return true;
}

bool Recovery::BlocksAdmission() const {
  return !stopping_.empty() || has_resigned_ || shards_.HasLost();
}

void Recovery::Tick(absl::Duration elapsed) {
  for (Departure& departure : departures_) departure.patience -= elapsed;
  if (phase_ == JobPhase::kSuspended) absent_for_ += elapsed;
}

void Recovery::SuspendFor(PeerId daemon, const absl::Status& why) {
  const bool is_suspended = phase_ == JobPhase::kSuspended;
  const std::optional<size_t> shard = daemon != 0 ? setup_.ShardOn(daemon) : std::nullopt;
  if (shard && stopping_.empty() && !is_suspended && state_.damage.ok() &&
      shards_.CanSpare(*shard)) {
    return LoseShard(
        *shard, Unavailable(why.message(), ", and gives up its part of job '", setup_.name, "'"));
  }
  stopping_.insert(daemon);
  if (!state_.has_weights) return lose_state_(why);
  was_live_ = false;
  if (!is_suspended) SendMembersAway(why);
}

void Recovery::SendMembersAway(const absl::Status& why) {
  membership_.AwaitReturns(membership_.members().size());
  while (!membership_.members().empty()) {
    membership_.Dismiss(*membership_.members().front(), why);
  }
  readers_.EndSnapshots(why);
  if (phase_ == JobPhase::kMoving && reconfiguration_.Abort(why)) mover_.MarkDue();
}

void Recovery::Park() {
  ledger_.RaiseStamp();
  shards_.Park();
  outbox_.Note(LogLevel::kInfo, "job '", setup_.name, "' is suspended at step ",
               state_.progress.step());
}

bool Recovery::GiveUpOnAbsent() {
  const std::vector<size_t> absent = shards_.Absent();
  if (!stopping_.empty() || absent.empty()) return false;
  const auto count = [&](bool is_registered) {
    return static_cast<size_t>(std::ranges::count_if(absent, [&](size_t shard) {
      return context_.is_registered(setup_.DaemonId(shard)) == is_registered;
    }));
  };
  const bool is_covered = FewestCopies(setup_, /*must_be_present=*/true) > 0;
  // A daemon that is registered in etcd may be restarting, or loading its shards.
  if (!is_covered && count(true) > 0) absent_for_ = absl::ZeroDuration();
  // Unless the job can roll back, nothing is gained by giving up a daemon that may yet return.
  const bool may_roll_back = was_live_ && !state_.checkpoint.empty() && !membership_.empty();
  const absl::Duration lease = setup_.leases.lease;
  const bool is_due = is_covered
                          ? absent_for_ >= lease || (was_live_ && count(false) == absent.size())
                          : may_roll_back && absent_for_ >= kLeasesOfAbsence * lease;
  if (!is_due) return false;
  for (const size_t shard : absent) {
    LoseShard(shard, Unavailable(setup_.DaemonName(shard),
                                 " did not come back with its part of job '", setup_.name, "'"));
  }
  return true;
}

bool Recovery::EndSuspension() {
  // Until every shard has answered that it is parked, a lane could reach one that is replaced.
  if (!stopping_.empty() || !shards_.Absent().empty() || !shards_.have_all_answered()) return false;
  was_live_ = false;
  absent_for_ = absl::ZeroDuration();
  outbox_.Note(LogLevel::kInfo, "job '", setup_.name, "' goes on from step ",
               state_.progress.step());
  return true;
}

void Recovery::Regroup(v1::DaemonCommand roster) {
  if (shards_.HasLost()) mover_.MarkDue();
  ledger_.RaiseStamp();
  shards_.Regroup(std::move(roster));
}

bool Recovery::OnHello(PeerId daemon, const v1::Hello& hello) {
  // If this daemon had an orderly stop, the others may have had one too.
  if (hello.has_loaded_shards()) was_live_ = false;
  for (const size_t shard : shards_.Absent()) {
    if (phase_ == JobPhase::kEnded || setup_.DaemonId(shard) != hello.endpoint().daemon_id())
      continue;
    const std::string name = setup_.DaemonName(shard);
    if (const std::optional<uint64_t> step = shards_.StepAheadOfRecord(hello)) {
      LoseShard(shard, Unavailable(name, " has job '", setup_.name, "' at step ", *step,
                                   ", but its record is of step ", state_.progress.step(),
                                   ", as after etcd was restored from a snapshot"));
    } else if (!state_.is_abridged && shards_.TakeBack(shard, daemon, hello)) {
      absent_for_ = absl::ZeroDuration();
      return true;
    } else if (std::ranges::count(hello.unread_jobs(), Hash(setup_.id.data(), setup_.id.size())) >
               0) {
      outbox_.Note(LogLevel::kError, name, " cannot read its part of job '", setup_.name,
                   "'; see its log");
    } else {
      LoseShard(shard, Unavailable(name, " came back without its part of job '", setup_.name, "'"));
    }
  }
  return false;
}

bool Recovery::AwaitFileOf(PeerId daemon, const std::string& loss) {
  std::erase_if(departures_, [daemon](const Departure& each) { return each.daemon == daemon; });
  const std::optional<size_t> shard = setup_.ShardOn(daemon);
  // A change in progress ends with a command that outdates the file, or cannot stop at once.
  if (!shard || phase_ == JobPhase::kSuspended || IsChanging(phase_) ||
      !shards_.journal().IsSaved(setup_.DaemonId(*shard)) || shards_.CanSpare(*shard)) {
    return false;
  }
  SuspendFor(daemon, Unavailable(loss));
  return true;
}

void Recovery::LoseDaemon(PeerId daemon, const std::string& loss, bool may_return) {
  stopping_.erase(daemon);
  mover_.StopAvoiding(daemon);
  const std::optional<size_t> shard = setup_.ShardOn(daemon);
  if (!shard) {
    if (reconfiguration_.LoseRecipient(daemon, Unavailable(loss))) mover_.MarkDue();
  } else if (phase_ == JobPhase::kSuspended && may_return) {
    shards_.MarkAbsent(*shard);
  } else {
    LoseShard(*shard, Unavailable(loss, ", and with it a part of job '", setup_.name, "'"));
  }
}

void Recovery::OnShardLost(PeerId daemon, const v1::Error& error) {
  if (const std::optional<size_t> shard = setup_.ShardOn(daemon)) {
    mover_.Avoid(daemon);
    LoseShard(*shard, Fail(absl::StatusCode::kDataLoss, setup_.DaemonName(*shard),
                           " lost its part of job '", setup_.name, "': ", error.message()));
  } else if (reconfiguration_.LoseRecipient(daemon, absl::DataLossError(error.message()))) {
    mover_.Avoid(daemon);
  }
}

void Recovery::LoseShard(size_t shard, const absl::Status& why) {
  if (phase_ == JobPhase::kEnded) return;
  if (!shards_.CanSpare(shard)) return lose_state_(why);
  const PeerId daemon = setup_.shards[shard].daemon;
  stopping_.erase(daemon);
  reconfiguration_.StopAwaiting(daemon);
  shards_.MarkLost(shard);
  outbox_.Note(LogLevel::kWarning, why.message(), "; its other copies take over at step ",
               state_.progress.step());
  SendMembersAway(Unavailable(why.message(), "; it has other copies"));
}

}  // namespace zerod::server
