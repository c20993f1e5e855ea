// Who waits for whom: leases, the step timeout, and the status that shows them.
#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"
#include "common/status.h"
#include "server/coordinator/job.h"

namespace zerod::server {

// When a whole launch is stopped with Ctrl-Z, none of its trainers is live and so none is lost.
bool Job::IsLive(const Trainer& trainer) const { return trainer.silent < setup_.leases.lease / 2; }

bool Job::IsNeeded() const {
  if (readers_.saving()) return true;
  const std::vector<Trainer*> all = membership_.All();
  return std::any_of(all.begin(), all.end(),
                     [&](const Trainer* trainer) { return trainer->silent < setup_.leases.lease; });
}

bool Job::IsWaiting(const Trainer& trainer) const {
  if (trainer.state == State::kSealed) return phase_ != Phase::kCommitting || trainer.commit;
  if (trainer.state == State::kComputing) return trainer.awaits_turn;
  return trainer.state != State::kWriting;
}

// The lowest micro-batch has its turn. So if all wait, a daemon or the way to it is to blame.
std::vector<Trainer*> Job::StuckPushers() const {
  std::vector<Trainer*> stuck;
  for (Trainer* member : membership_.members()) {
    if (!IsWaiting(*member)) return {};
    if (member->state == State::kComputing) stuck.push_back(member);
  }
  return stuck;
}

std::vector<std::string> Job::WaitingFor() const {
  std::vector<std::string> names;
  names.reserve(awaited_shards_.size());
  for (size_t shard = 0; shard < setup_.shards.size(); ++shard) {
    const bool is_behind =
        journal_.Awaits(setup_.DaemonId(shard)) && setup_.shards[shard].daemon != 0;
    if (!awaited_shards_.contains(shard) && !is_behind) continue;
    const auto trouble = unforwarded_.find(shard);
    names.push_back(setup_.DaemonName(shard) +
                    (trouble == unforwarded_.end() ? "" : " (" + trouble->second.why + ")"));
  }
  for (const Trainer* member : membership_.members()) {
    if (!IsWaiting(*member)) names.push_back(member->Name());
  }
  if (membership_.HasVacancy()) names.emplace_back("a trainer to follow the job's move");
  for (const Trainer* member : StuckPushers()) {
    names.push_back("the daemons to take the pushes of " + member->Name());
  }
  if (const size_t missing = membership_.Missing(); missing > 0) {
    names.push_back(absl::StrCat(missing, missing == 1 ? " more trainer" : " more trainers",
                                 " to reach min_trainers"));
  } else if (phase_ == Phase::kGathering && !membership_.empty()) {
    names.emplace_back(trainers() < returning_ ? "the other trainers to return"
                                               : "the rest of a team");
  }
  for (size_t shard = 0; shard < setup_.shards.size(); ++shard) {
    const PeerId daemon = setup_.shards[shard].daemon;
    if (!setup_.shards[shard].is_lost && (daemon == 0 || stopping_.contains(daemon))) {
      names.push_back(setup_.DaemonName(shard) + " to start again");
    }
  }
  if (names.empty() && stopping_.contains(0)) names.emplace_back("the coordinator to start again");
  if (move_ && !move_->awaited.empty()) names.emplace_back("chunks to move");
  if ((amendment_ || move_) && readers_.saving()) names.emplace_back("a save");
  return names;
}

std::string Job::WaitingForPhrase() const {
  constexpr size_t kNamed = 4;
  std::vector<std::string> names = WaitingFor();
  if (names.size() > kNamed + 1) {
    names[kNamed] = absl::StrCat(names.size() - kNamed, " others");
    names.resize(kNamed + 1);
  }
  return absl::StrJoin(names, " and ");
}

void Job::Tick(absl::Duration elapsed) {
  readers_.Tick(elapsed);
  departures_.Tick(elapsed);
  membership_.Tick(elapsed);
  TickCopies(elapsed);
  TickMove(elapsed);
  if (phase_ == Phase::kSuspended) absent_for_ += elapsed;
  if (phase_ == Phase::kGathering && returning_ > 0) {
    if (!membership_.empty()) grace_ = std::min(grace_, setup_.leases.lease);
    if ((grace_ -= elapsed) <= absl::ZeroDuration()) returning_ = 0;
  }
  absl::Duration longest_wait;
  for (Trainer* trainer : membership_.All()) {
    trainer->silent += elapsed;
    const bool waits = IsLive(*trainer) && IsWaiting(*trainer);
    trainer->waited = waits ? trainer->waited + elapsed : absl::ZeroDuration();
    longest_wait = std::max(longest_wait, trainer->waited);
  }
  // The margin lets trainers that were stopped together wake together.
  const absl::Duration lease = setup_.leases.lease;
  const bool someone_is_held_up = longest_wait >= lease / 4;
  std::vector<PeerId> peers;
  for (const Trainer* trainer : membership_.All()) peers.push_back(trainer->peer);
  for (PeerId peer : peers) {
    Trainer* const trainer = membership_.Find(peer);
    if (trainer == nullptr) continue;  // it went with an earlier one
    const bool idle = setup_.leases.expire_idle && trainer->silent >= trainer->timeout;
    if (trainer->silent >= lease && (someone_is_held_up || idle)) {
      Remove(*trainer, Fail(absl::StatusCode::kAborted, "it was silent for ",
                            absl::FormatDuration(trainer->silent), ", and its lease lapsed"));
    } else if (!trainer->team_loss.empty() && !IsWaiting(*trainer) && longest_wait >= lease) {
      // It can never seal. Until now it had the time to leave, or to begin a save.
      Remove(*trainer, Unavailable("a trainer of its team has left"));
    } else if (trainer->waited < trainer->timeout) {
      continue;
    } else if (trainer->state == State::kJoining) {
      Remove(*trainer, Fail(absl::StatusCode::kDeadlineExceeded, "waited ",
                            absl::FormatDuration(trainer->timeout), " (step_timeout_s) for ",
                            WaitingForPhrase()));
    } else {
      TimeOut(trainer->timeout);
    }
  }
  Advance();
}

void Job::TimeOut(absl::Duration timeout) {
  const absl::Status error =
      Fail(absl::StatusCode::kDeadlineExceeded, "step ", record_.progress.step() + 1, " waited ",
           absl::FormatDuration(timeout), " (step_timeout_s) for ", WaitingForPhrase());
  Doom(std::string(error.message()), error);
  AbortMove(error);
  if (phase_ == Phase::kMeasuring || phase_ == Phase::kProbing) {
    // A member that sealed without a commit takes the decision for its answer.
    return Conclude(Verdict(*doom_));
  }
  // They are listed first, since a teammate's loss ends the wait of one that is not to blame.
  std::vector<PeerId> late;
  for (const Trainer* member : StuckPushers()) late.push_back(member->peer);
  for (const Trainer* member : membership_.members()) {
    if (!IsWaiting(*member)) late.push_back(member->peer);
  }
  for (const PeerId peer : late) {
    if (Trainer* const member = membership_.Find(peer)) Remove(*member, error);
  }
  Enter(phase_);
}

v1::JobStatus Job::Describe() const {
  constexpr std::array kPhases{"allocating", "gathering",  "computing", "writing",
                               "measuring",  "committing", "probing",   "amending",
                               "moving",     "suspended",  "ended"};
  constexpr std::array kStates{"joining", "computing", "offering", "writing",
                               "written", "sealed",    "amending", "moving"};
  v1::JobStatus status;
  status.set_name(name());
  status.set_id(record_.stamp.job_id());
  status.set_ephemeral(setup_.ephemeral);
  const bool is_idle = membership_.empty() && phase_ < Phase::kMoving;
  status.set_phase(is_idle ? "idle" : kPhases.at(static_cast<size_t>(phase_)));
  status.set_step(record_.progress.step());
  status.set_skipped_steps(record_.progress.skipped_steps());
  status.set_term(record_.stamp.term());
  status.set_attempt(record_.stamp.attempt());
  status.set_parameters(setup_.layout.trainable_elements());
  status.set_rule(setup_.spec.rule().name());
  for (int i = 0; i < setup_.placement.daemons_size(); ++i) {
    v1::ShardStatus& shard = *status.add_shards();
    shard.set_daemon_id(setup_.placement.daemons(i).daemon_id());
    for (const uint64_t bytes : setup_.shards[i].size.gpu_bytes()) {
      shard.set_gpu_bytes(shard.gpu_bytes() + bytes);
    }
    shard.set_tier(setup_.tier == v1::TIER_NVME ? "nvme" : shard.gpu_bytes() > 0 ? "gpu" : "cpu");
    shard.set_chunks(setup_.shards[i].chunks);
    shard.set_bytes(setup_.shards[i].size.memory_bytes());
    shard.set_disk_bytes(setup_.shards[i].size.disk_bytes());
  }
  DescribeCopies(status);
  status.set_owner(owner().name());
  clock_.Describe(status, context_.now());
  readers_.Describe(status);
  if (!checkpoint_.empty() && status.last_checkpoint().empty())
    status.set_last_checkpoint(checkpoint_);
  bool held_up = phase_ == Phase::kSuspended;
  for (const Trainer* trainer : membership_.All()) {
    v1::TrainerStatus& row = *status.add_trainers();
    row.set_member_id(trainer->member_id);
    row.set_rank(trainer->rank);
    row.set_host(trainer->host);
    row.set_pid(trainer->pid);
    row.set_state(kStates.at(static_cast<size_t>(trainer->state)));
    row.mutable_transports()->Add(trainer->transports.begin(), trainer->transports.end());
    row.set_lateness_s(absl::ToDoubleSeconds(trainer->lateness.value_or(absl::ZeroDuration())));
    held_up |= IsWaiting(*trainer);
    status.set_waited_s(std::max(status.waited_s(), absl::ToDoubleSeconds(trainer->waited)));
  }
  if (held_up) {
    for (const std::string& name : WaitingFor()) status.add_waiting_for(name);
  }
  return status;
}

}  // namespace zerod::server
