#include "server/coordinator/job/mover.h"

#include <algorithm>

#include "common/status.h"
#include "server/coordinator/placement/copies.h"

namespace zerod::server {
namespace {

// The time between tries to add the copies that a job lacks, since room may have come free.
constexpr int kLeasesBetweenRebuilds = 6;

}  // namespace

void Mover::Request() {
  is_due_ = true;
  error_ = absl::OkStatus();
  for (Trainer* member : membership_.members()) member->delays_move = absl::ZeroDuration();
}

void Mover::Tick(absl::Duration elapsed) {
  if ((since_rebuild_ += elapsed) >= kLeasesBetweenRebuilds * setup_.leases.lease) {
    since_rebuild_ = absl::ZeroDuration();
    is_due_ |= setup_.replicas() > 1 && FewestCopies(setup_) < setup_.replicas();
  }
  if (!is_due_ || phase_ != JobPhase::kComputing) return;
  // A move that has waited a step timeout for the next step is reported, and stays due.
  for (Trainer* member : membership_.members()) {
    if (member->IsWaiting(phase_) || (member->delays_move += elapsed) < member->timeout) continue;
    member->delays_move = absl::ZeroDuration();
    error_ = Fail(absl::StatusCode::kDeadlineExceeded, "job '", setup_.name,
                  "' moves only between two steps, but ", member->Name(), " has taken none for ",
                  absl::FormatDuration(member->timeout),
                  " (step_timeout_s); try again when it trains, or once it has closed");
  }
}

std::optional<Reconfiguration::Plan> Mover::Plan() {
  if (setup_.tier == v1::TIER_GPU) {
    is_due_ |= shards_.SetGpuLimits(GpuLimitsOf(membership_.All(), setup_));
  }
  if (!is_due_ || !state_.has_weights || !state_.damage.ok()) return std::nullopt;
  is_due_ = false;
  if (IsFilling(setup_.placement)) return std::nullopt;  // The fill's end makes it due again.
  absl::StatusOr<Relocation> move = Relocate();
  error_.Update(move.status());
  // A move ends snapshots and waits for saves, so one that is not urgent lets them finish first.
  is_due_ = move.ok() && move->can_wait && readers_.has_snapshots();
  if (move.ok() && !move->IsEmpty() && !is_due_) {
    return Reconfiguration::Plan{std::move(move->next), std::move(move->changed)};
  }
  full_.clear();
  return std::nullopt;
}

absl::StatusOr<Relocation> Mover::Relocate() const {
  const std::vector<Trainer*> trainers = membership_.All();
  std::set<std::string> save_directories;
  if (const auto& periodic = admissions_.cohort().periodic_save()) {
    save_directories.insert(periodic->directory());
  }
  for (const Trainer* trainer : trainers) {
    if (trainer->periodic_save) save_directories.insert(trainer->periodic_save->directory());
  }
  std::vector<Candidate> candidates = context_.candidates_for(setup_);
  std::optional<v1::Endpoint> unreached;
  std::erase_if(candidates, [&](const Candidate& candidate) {
    if (setup_.ShardOn(candidate.daemon)) return false;
    const auto reaches = [&](const v1::ForcedTransport& forced) {
      return Reaches(forced, candidate);
    };
    if (!reaches(admissions_.last_forced_transport()) ||
        !std::ranges::all_of(trainers, reaches, &Trainer::forced_transport)) {
      unreached = candidate.endpoint;
      return true;
    }
    return avoided_.contains(candidate.daemon) || full_.contains(candidate.daemon) ||
           !std::ranges::all_of(save_directories, [&](const std::string& directory) {
             return setup_.MayWrite(candidate.checkpoint_roots, directory);
           });
  });
  absl::StatusOr<Relocation> move =
      RelocateJob(setup_, candidates, std::max<size_t>(trainers.size(), membership_.returning()));
  if (move.ok() || !unreached) return move;
  return WithUnreached(move.status(), *unreached);
}

absl::Status Mover::Prepare(Reconfiguration::Plan& plan) {
  ledger_.RaiseTerm();
  // Daemons fetch from each other as member 0.
  v1::DaemonCommand command = attempt_.RosterCommand();
  auto& members = *command.mutable_roster()->mutable_members();
  members.Add(0);
  std::ranges::sort(members);
  shards_.Tell(std::move(command));
  *plan.create.mutable_donors() = setup_.placement;
  return absl::OkStatus();
}

void Mover::Switch(const JobSetup& /*next*/) {
  readers_.EndSnapshots(Fail(absl::StatusCode::kAborted, "job '", setup_.name, "' has moved"));
  ledger_.RaiseTerm();
}

void Mover::Finish(const absl::Status& status, const std::set<PeerId>& full) {
  const absl::Status error = Annotate(status, "job '" + setup_.name + "' cannot move");
  if (error.ok()) {
    is_due_ |= setup_.replicas() > 1 || setup_.tier == v1::TIER_GPU;
    outbox_.Note(LogLevel::kInfo, "job '", setup_.name, "' has moved, and is on ",
                 setup_.shards.size(), setup_.shards.size() == 1 ? " daemon" : " daemons");
  } else {
    outbox_.Note(LogLevel::kWarning, error.message());
  }
  // The move is tried again without the daemons that were full, if the others have the room.
  if (!full.empty() && !shards_.HasLost()) {
    full_.insert(full.begin(), full.end());
    if (const absl::StatusOr<Relocation> retry = Relocate(); retry.ok() && !retry->IsEmpty()) {
      return MarkDue();
    }
  }
  full_.clear();
  if (!error.ok()) error_ = error;
}

}  // namespace zerod::server
