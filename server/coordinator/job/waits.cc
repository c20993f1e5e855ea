#include "server/coordinator/job/waits.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"
#include "common/status.h"

namespace zerod::server {

void Waits::Tick(absl::Duration elapsed, absl::FunctionRef<void(const absl::Status&)> time_out) {
  const absl::Duration lease = setup_.leases.lease;
  absl::Duration longest_wait;
  std::vector<PeerId> peers;
  for (Trainer* trainer : membership_.All()) {
    trainer->silent += elapsed;
    // When a whole launch is stopped with Ctrl-Z, none of its trainers waits, and so none is lost.
    const bool waits = trainer->silent < lease / 2 && trainer->IsWaiting(phase_);
    trainer->waited = waits ? trainer->waited + elapsed : absl::ZeroDuration();
    longest_wait = std::max(longest_wait, trainer->waited);
    peers.push_back(trainer->peer);
  }
  // The margin lets trainers that were stopped together wake together.
  const bool someone_is_held_up = longest_wait >= lease / 4;
  for (const PeerId peer : peers) {
    Trainer* const trainer = membership_.Find(peer);
    if (trainer == nullptr) continue;  // It was removed with a teammate.
    const bool is_idle = setup_.leases.expire_idle && trainer->silent >= trainer->timeout;
    if (trainer->silent >= lease && (someone_is_held_up || is_idle)) {
      removals_.Remove(*trainer,
                       Fail(absl::StatusCode::kAborted, "it was silent for ",
                            absl::FormatDuration(trainer->silent), ", and its lease lapsed"));
    } else if (!trainer->team_loss.empty() && !trainer->IsWaiting(phase_) &&
               longest_wait >= lease) {
      // A member of a broken team can never seal. It has had a lease to leave or to begin a save.
      removals_.Remove(*trainer, Unavailable("a trainer of its team has left"));
    } else if (trainer->waited >= trainer->timeout) {
      const std::string wait = absl::StrCat("waited ", absl::FormatDuration(trainer->timeout),
                                            " (step_timeout_s) for ", Phrase());
      if (trainer->state == Trainer::State::kJoining) {
        removals_.Remove(*trainer, absl::DeadlineExceededError(wait));
      } else {
        time_out(Fail(absl::StatusCode::kDeadlineExceeded, "step ", state_.progress.step() + 1, " ",
                      wait));
      }
    }
  }
}

void Waits::RemoveLate(const absl::Status& why) {
  // The late are listed before any is removed, since a removal also ends its teammates' waits.
  std::vector<PeerId> late;
  for (const Trainer* member : StuckPushers()) late.push_back(member->peer);
  for (const Trainer* member : membership_.members()) {
    if (!member->IsWaiting(phase_)) late.push_back(member->peer);
  }
  for (const PeerId peer : late) {
    if (Trainer* const member = membership_.Find(peer)) removals_.Remove(*member, why);
  }
}

// The lowest micro-batch never waits for a turn. If all wait, a daemon or the network is at fault.
std::vector<Trainer*> Waits::StuckPushers() const {
  std::vector<Trainer*> stuck;
  for (Trainer* member : membership_.members()) {
    if (!member->IsWaiting(phase_)) return {};
    if (member->state == Trainer::State::kComputing) stuck.push_back(member);
  }
  return stuck;
}

std::vector<std::string> Waits::WaitingFor() const {
  std::vector<std::string> names;
  for (size_t shard = 0; shard < setup_.shards.size(); ++shard) {
    const PeerId daemon = setup_.shards[shard].daemon;
    const bool is_behind = shards_.journal().Awaits(setup_.DaemonId(shard)) && daemon != 0;
    const bool is_amending = phase_ == JobPhase::kAmending && reconfiguration_.Awaits(daemon);
    if (!shards_.Awaits(shard) && !is_behind && !is_amending) continue;
    const std::optional<std::string> error = attempt_.ForwardingError(shard);
    names.push_back(setup_.DaemonName(shard) + (error ? " (" + *error + ")" : ""));
  }
  for (const Trainer* member : membership_.members()) {
    if (!member->IsWaiting(phase_)) names.push_back(member->Name());
  }
  if (membership_.HasReservedPlace()) names.emplace_back("a trainer to follow the job's move");
  for (const Trainer* member : StuckPushers()) {
    names.push_back("the daemons to take the pushes of " + member->Name());
  }
  if (const size_t missing = membership_.Missing(); missing > 0) {
    names.push_back(absl::StrCat(missing, missing == 1 ? " more trainer" : " more trainers",
                                 " to reach min_trainers"));
  } else if (phase_ == JobPhase::kGathering && !membership_.empty()) {
    names.emplace_back(membership_.size() < membership_.returning() ? "the other trainers to return"
                                                                    : "the rest of a team");
  }
  const std::set<PeerId>& stopping = recovery_.stopping();
  for (size_t shard = 0; shard < setup_.shards.size(); ++shard) {
    const PeerId daemon = setup_.shards[shard].daemon;
    if (!setup_.shards[shard].is_lost && (daemon == 0 || stopping.contains(daemon))) {
      names.push_back(setup_.DaemonName(shard) + " to start again");
    }
  }
  if (names.empty() && stopping.contains(0)) names.emplace_back("the coordinator to start again");
  if (phase_ == JobPhase::kMoving && reconfiguration_.awaits_daemons()) {
    names.emplace_back("chunks to move");
  }
  if (reconfiguration_.next() != nullptr && readers_.saving()) names.emplace_back("a save");
  return names;
}

std::string Waits::Phrase() const {
  constexpr size_t kNamed = 4;
  std::vector<std::string> names = WaitingFor();
  if (names.size() > kNamed + 1) {
    names[kNamed] = absl::StrCat(names.size() - kNamed, " others");
    names.resize(kNamed + 1);
  }
  return absl::StrJoin(names, " and ");
}

void Waits::Describe(v1::JobStatus& status) const {
  // This lists the name of each Trainer::State, in order.
  constexpr std::array kStates{"joining", "computing", "offering", "writing",
                               "written", "sealed",    "amending", "moving"};
  bool is_held_up = phase_ == JobPhase::kSuspended;
  for (const Trainer* trainer : membership_.All()) {
    v1::TrainerStatus& row = *status.add_trainers();
    row.set_member_id(trainer->member_id);
    row.set_rank(trainer->rank);
    row.set_host(trainer->host);
    row.set_pid(trainer->pid);
    row.set_state(kStates.at(static_cast<size_t>(trainer->state)));
    row.mutable_transports()->Add(trainer->transports.begin(), trainer->transports.end());
    row.set_lateness_s(absl::ToDoubleSeconds(trainer->lateness.value_or(absl::ZeroDuration())));
    is_held_up |= trainer->IsWaiting(phase_);
    status.set_waited_s(std::max(status.waited_s(), absl::ToDoubleSeconds(trainer->waited)));
  }
  if (!is_held_up) return;
  for (const std::string& name : WaitingFor()) status.add_waiting_for(name);
}

}  // namespace zerod::server
