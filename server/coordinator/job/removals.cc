#include "server/coordinator/job/removals.h"

#include "common/messages.h"
#include "common/status.h"

namespace zerod::server {

absl::Status Removals::OnLeave(Trainer& trainer, const v1::Leave& leave, bool in_open_attempt) {
  using enum Trainer::State;
  if (trainer.state == kJoining) return absl::CancelledError("it left before it was admitted");
  ZEROD_RETURN_IF_ERROR(CheckClientState(leave.client_state()));
  const std::string name = trainer.Name();
  if (in_open_attempt && leave.pushed()) attempt_.MarkVoid(name + " left in the middle of it");
  if (membership_.IsOrdered()) attempt_.MarkVoid(name + " left, and its turns with it");
  BreakTeam(trainer, name + " left");
  for (Trainer* teammate : membership_.Teammates(trainer)) {
    if (teammate->state != kSealed) continue;
    // The teammate has pushed gradients of the trainer that leaves, which may own a partition.
    attempt_.MarkVoid(name + " left its team");
    if (membership_.HasOnlyTeamOf(trainer)) Exclude(*teammate);
  }
  if (in_open_attempt && trainer.state == kComputing && !leave.client_state().empty()) {
    ledger_.SetClientState(leave.client_state());
  }
  outbox_.Note(LogLevel::kInfo, "job '", setup_.name, "': ", name, " left");
  membership_.Erase(trainer.peer);
  return absl::OkStatus();
}

void Removals::Remove(Trainer& trainer, const absl::Status& why) {
  if (trainer.is_displaced) {  // It is about to resume, so its team and the attempt stay whole.
    membership_.Dismiss(trainer, why);
    membership_.ReservePlace();
    if (membership_.empty()) membership_.AwaitReturns(1);
    return;
  }
  const std::string loss = absl::StrCat(trainer.Name(), " was lost: ", why.message());
  const std::string launch = trainer.returns ? "" : trainer.launch;
  const bool is_member = trainer.state != Trainer::State::kJoining;
  const bool lacks_lanes = is_member && trainer.returns && trainer.transports.empty();
  const bool has_timed_out = absl::IsDeadlineExceeded(why);
  const auto code = has_timed_out ? why.code() : absl::StatusCode::kUnavailable;
  if (is_member) {
    attempt_.MarkVoid(loss);
    BreakTeam(trainer, loss);
  }
  for (Trainer* teammate : membership_.Teammates(trainer)) {
    if (is_member && state_.has_weights) {
      Exclude(*teammate, code);
    } else {
      membership_.Dismiss(*teammate, Fail(code, "its teammate ", loss));
    }
  }
  outbox_.Note(LogLevel::kWarning, "job '", setup_.name, "': ", loss);
  membership_.Dismiss(trainer, why);
  // The trainer will try again, so a job without a name must not end with it.
  if (lacks_lanes && membership_.empty()) membership_.AwaitReturns(1);
  if (is_member || !membership_.members().empty() || launch.empty()) return;
  admissions_.FailLaunch(
      launch,
      has_timed_out ? why : Fail(absl::StatusCode::kAborted, "before training began, ", loss));
}

void Removals::BreakTeam(const Trainer& member, const std::string& loss) {
  for (Trainer* teammate : membership_.Teammates(member)) {
    if (!teammate->team_loss.empty()) continue;
    teammate->team_loss = loss;
    membership_.Notify(*teammate);
  }
}

void Removals::Exclude(Trainer& member, absl::StatusCode code) {
  if (IsDeciding(phase_)) return;  // Every push is in, so the member hears the decision first.
  if (!membership_.HasOnlyTeamOf(member)) {
    // The member may have just been given a seat, and the others would wait for its pushes.
    if (membership_.IsOrdered()) attempt_.MarkVoid(member.team_loss);
    membership_.Dismiss(member, Fail(code, "its teammate ", member.team_loss));
  } else if (member.state == Trainer::State::kSealed) {
    attempt_.RejectSeal(member);
  }
}

}  // namespace zerod::server
