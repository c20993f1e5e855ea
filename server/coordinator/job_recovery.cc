// How a job outlasts its daemons' restarts, and what is left of it when it loses its state.
//
// To suspend it, its trainers are sent away. That ends whatever was under way, as their loss would,
// and leaves every shard at one version. There the shards are parked, under a stamp of their own.
// A coordinator that takes up a journaled job brings its shards to that same point. The files that
// daemons save of them stay of use until the job's state next changes.
#include <algorithm>

#include "common/hash.h"
#include "common/messages.h"
#include "common/status.h"
#include "server/coordinator/job.h"
#include "server/coordinator/placement/copies.h"

namespace zerod::server {
namespace {

// For a daemon that a running job cannot do without, after the coordinator has changed.
constexpr int kLeasesOfAbsence = 3;

}  // namespace

absl::Status Job::CheckCohort(const v1::Attach& attach) {
  if (!attach.cohort().empty()) {
    if (attach.cohort() == cohort_.id()) return absl::OkStatus();
    return Refused("another launch has taken over job '", name(), "'");
  }
  if (membership_.empty() && TakesOver(attach, returning_)) {
    // Trainers that were dropped may yet wake, and an elastic one like them does not shut them out.
    const bool is_alike = attach.elastic() && !cohort_.id().empty() &&
                          cohort_.CheckJoiner(attach).ok() && !cohort_.MustFollow(attach);
    cohort_ = Cohort(is_alike ? cohort_.id() : context_.new_id());
    returning_ = 0;
    readers_.ForgetPeriodicError();
  }
  return membership_.HasIncumbents() ? absl::OkStatus() : cohort_.CheckJoiner(attach);
}

void Job::AwaitReturns(uint32_t trainers) {
  returning_ = std::max(returning_, trainers);
  grace_ = kLeasesOfGrace * setup_.leases.lease;
}

void Job::Suspend(Departure departure) {
  departures_.Add(std::move(departure));
  Advance();
}

void Job::LetGo(const Departure& departure) {
  for (const Trainer* member : membership_.members())
    HeartbeatReplyTo(*member).set_is_sent_away(true);
  if (!departure.awaited) return SendMembersAway(departure.why);
  SuspendFor(*departure.awaited, departure.why);
}

void Job::SuspendFor(PeerId daemon, const absl::Status& why) {
  const std::optional<size_t> shard = daemon != 0 ? ShardOn(daemon) : std::nullopt;
  if (shard && stopping_.empty() && phase_ != Phase::kSuspended && record_.damage.ok() &&
      CanSpare(*shard)) {
    return LoseShard(*shard,
                     Unavailable(why.message(), ", and gives up its part of job '", name(), "'"));
  }
  stopping_.insert(daemon);
  if (!has_weights_) return End(why);
  was_live_ = false;
  if (phase_ != Phase::kSuspended) SendMembersAway(why);
}

void Job::SendMembersAway(const absl::Status& why) {
  AwaitReturns(membership_.members().size());
  for (const Trainer* trainer : std::vector(membership_.members())) {
    outbox_.ended.emplace_back(trainer->peer, why);
    membership_.Erase(trainer->peer);
  }
  readers_.EndSnapshots(why);
  if (AbortMove(why)) should_reconsider_ = true;
}

void Job::Park() {
  RaiseStamp();
  journal_.NoteParked();
  v1::DaemonCommand command;
  command.set_park(true);
  AskShards(std::move(command));
  outbox_.Note(LogLevel::kInfo, "job '", name(), "' is suspended at step ",
               record_.progress.step());
  Enter(Phase::kSuspended);
}

bool Job::IsParked(bool all) const {
  return ended() || (phase_ == Phase::kSuspended && (!all || awaited_shards_.empty()));
}

std::vector<size_t> Job::AbsentShards() const {
  std::vector<size_t> absent;
  for (size_t shard = 0; shard < setup_.shards.size(); ++shard) {
    if (setup_.shards[shard].daemon == 0 && !setup_.shards[shard].is_lost) absent.push_back(shard);
  }
  return absent;
}

bool Job::Resume() {
  if (!stopping_.empty()) return false;
  if (!AbsentShards().empty()) return GiveUpOnAbsent();
  if (!awaited_shards_.empty()) return false;  // a lane could yet reach a shard that is replaced
  was_live_ = false;
  absent_for_ = absl::ZeroDuration();
  has_new_setup_ = true;  // the daemons may have other addresses
  Regroup();
  outbox_.Note(LogLevel::kInfo, "job '", name(), "' goes on from step ", record_.progress.step());
  Enter(Phase::kGathering);
  return true;
}

bool Job::GiveUpOnAbsent() {
  const std::vector<size_t> absent = AbsentShards();
  const auto count = [&](bool is_registered) {
    return static_cast<size_t>(std::ranges::count_if(absent, [&](size_t shard) {
      return context_.is_registered(setup_.DaemonId(shard)) == is_registered;
    }));
  };
  const bool is_covered = FewestCopies(setup_, /*must_be_present=*/true) > 0;
  // One that is registered may be restarting, or loading its shards.
  if (!is_covered && count(true) > 0) absent_for_ = absl::ZeroDuration();
  // Otherwise nothing is gained by giving up a daemon that may yet come back.
  const bool may_roll_back = was_live_ && !checkpoint_.empty() && !membership_.empty();
  const absl::Duration lease = setup_.leases.lease;
  const bool is_due = is_covered
                          ? absent_for_ >= lease || (was_live_ && count(false) == absent.size())
                          : may_roll_back && absent_for_ >= kLeasesOfAbsence * lease;
  if (!is_due) return false;
  for (const size_t shard : absent) {
    if (ended()) break;
    LoseShard(shard, Unavailable(setup_.DaemonName(shard), " did not come back with its part of ",
                                 "job '", name(), "'"));
  }
  return true;
}

bool Job::Greet(PeerId daemon, const v1::Hello& hello) {
  // If this one was stopped in good order, so may the others have been.
  if (hello.has_loaded_shards()) was_live_ = false;
  for (const size_t shard : AbsentShards()) {
    if (ended() || setup_.DaemonId(shard) != hello.endpoint().daemon_id()) continue;
    if (const std::optional<uint64_t> step = StepAhead(hello)) {
      LoseShard(shard, Unavailable(setup_.DaemonName(shard), " has job '", name(), "' at step ",
                                   *step, ", but its record is of step ", record_.progress.step(),
                                   ", as after etcd was restored from a snapshot"));
      continue;
    }
    if (!record_.is_abridged && TakeBack(shard, daemon, hello)) {
      outbox_.copies.push_back({{daemon}, WholeRecord()});
      return true;
    }
    if (std::ranges::count(hello.unread_jobs(), Hash(id().data(), id().size())) > 0) {
      outbox_.Note(LogLevel::kError, setup_.DaemonName(shard), " cannot read its part of job '",
                   name(), "'; see its log");
      continue;
    }
    LoseShard(shard, Unavailable(setup_.DaemonName(shard), " came back without its part of job '",
                                 name(), "'"));
  }
  return false;
}

std::optional<uint64_t> Job::StepAhead(const v1::Hello& hello) const {
  for (const auto* stamps : {&hello.parked(), &hello.live()}) {
    const auto stamp = std::ranges::find(*stamps, id(), &v1::Stamp::job_id);
    if (stamp == stamps->end() || stamp->step() <= record_.progress.step()) continue;
    // It may only have missed the load of an earlier step.
    const v1::Stamp& last = journal_.pending() ? journal_.pending()->stamp() : journal_.settled();
    if (!IsBefore(*stamp, last)) return stamp->step();
  }
  return std::nullopt;
}

bool Job::TakeBack(size_t shard, PeerId daemon, const v1::Hello& hello) {
  Journal::Fit fit = Journal::Fit::kOfNoUse;
  bool is_parked_here = false;
  for (const auto* stamps : {&hello.parked(), &hello.live()}) {
    const auto stamp = std::ranges::find(*stamps, id(), &v1::Stamp::job_id);
    if (stamp == stamps->end() || IsBefore(record_.stamp, *stamp)) continue;
    const bool is_live = stamps == &hello.live();
    is_parked_here = !is_live && SameStamp(*stamp, record_.stamp);
    fit = journal_.Judge(*stamp, is_live);
  }
  if ((fit == Journal::Fit::kOfNoUse && !is_parked_here) ||
      setup_.shards[shard].size.gpu_bytes_size() > hello.endpoint().gpus_size()) {
    return false;
  }
  v1::Endpoint& endpoint = *setup_.placement.mutable_daemons(static_cast<int>(shard));
  endpoint = hello.endpoint();
  endpoint.set_host(hello.host());
  setup_.shards[shard].daemon = daemon;
  setup_.shards[shard].checkpoint_roots.assign(hello.checkpoint_roots().begin(),
                                               hello.checkpoint_roots().end());
  absent_for_ = absl::ZeroDuration();
  if (fit == Journal::Fit::kLacksPending) {
    outbox_.To(daemon) = *journal_.pending();
  } else {
    journal_.Excuse(setup_.DaemonId(shard));
  }
  journal_.NoteSaved(setup_.DaemonId(shard), fit != Journal::Fit::kLacksPending &&
                                                 IsUnchangedOnRecord() &&
                                                 std::ranges::count(hello.saved_jobs(), id()) > 0);
  if (!is_parked_here) {
    v1::DaemonCommand& command = ToDaemon(daemon);
    command.set_park(true);
    command.set_is_unchanged(IsUnchangedOnRecord());
    awaited_shards_.insert(shard);
  }
  return true;
}

bool Job::AwaitsFileOf(size_t shard) {
  // These end with a command that counts as a change, or cannot be broken off at once.
  const bool is_changing =
      phase_ == Phase::kWriting || phase_ == Phase::kAmending || phase_ == Phase::kMoving;
  return journal_.IsSaved(setup_.DaemonId(shard)) && !is_changing && !CanSpare(shard);
}

void Job::LoseDaemon(PeerId daemon, const std::string& loss, bool may_return) {
  if (ended()) return;
  departures_.Forget(daemon);
  if (const std::optional<size_t> shard = ShardOn(daemon);
      shard && phase_ != Phase::kSuspended && AwaitsFileOf(*shard)) {
    SuspendFor(daemon, Unavailable(loss));
    Advance();
    if (ended()) return;
  }
  stopping_.erase(daemon);
  shunned_.erase(daemon);
  if (const std::optional<size_t> shard = ShardOn(daemon)) {
    if (phase_ != Phase::kSuspended || !may_return) {
      LoseShard(*shard, Unavailable(loss, ", and with it a part of job '", name(), "'"));
    } else {
      setup_.shards[*shard].daemon = 0;
      awaited_shards_.erase(*shard);
    }
  } else if (LoseTaker(daemon, Unavailable(loss))) {
    should_reconsider_ = true;
  }
  Advance();
}

void Job::LoseState(const absl::Status& why) {
  if (!has_weights_) return End(why);
  if (checkpoint_.empty()) {
    return End(Fail(why.code(), why.message(), "; it has no checkpoint to go back to"));
  }
  remains_ = Record();
  outbox_.records.emplace_back(name(), remains_);
  End(Unavailable(why.message(), "; it goes back to ", checkpoint_));
}

}  // namespace zerod::server
