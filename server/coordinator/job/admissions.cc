#include "server/coordinator/job/admissions.h"

#include <algorithm>
#include <utility>

#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/job/agreement.h"

namespace zerod::server {

absl::Status Admissions::OnAttach(PeerId peer, const v1::Attach& attach) {
  if (attach.ephemeral() != setup_.ephemeral) {
    return Refused("job '", setup_.name, "' exists and is ", setup_.ephemeral ? "" : "not ",
                   "ephemeral");
  }
  if (attach.has_resumes() && (attach.resumes().job_id() != setup_.id || attach.cohort().empty())) {
    return Refused("job '", setup_.name, "' is not the one that this trainer would resume");
  }
  // A trainer that returns must not undo what later ones have set.
  const bool brings_save =
      attach.has_periodic_save() && !(attach.has_stepped() && cohort_.periodic_save());
  absl::Status refusal;
  if (const auto difference =
          SpecDifference(setup_.spec, attach.spec(), attach.takes_more_slots())) {
    refusal =
        Refused("the model or optimizer of rank ", attach.rank(), " (pid ", attach.pid(), " on ",
                attach.host(), ") differs from that of job '", setup_.name, "': ", *difference);
  } else if (brings_save) {
    refusal = readers_.CheckPeriodic(attach.periodic_save());
  }
  if (refusal.ok()) refusal = CheckCohort(attach);
  if (!refusal.ok()) {
    // Trainers that were started by hand count as one launch only until training begins.
    if (membership_.members().empty() && attach.cohort().empty() &&
        !(attach.launch().empty() && membership_.IsUnderWay())) {
      FailLaunch(attach.launch(), refusal);
    }
    return refusal;
  }
  ZEROD_RETURN_IF_ERROR(membership_.Arrive(peer, attach));
  shards_.AddNeeds(attach);
  Trainer& trainer = *membership_.Find(peer);
  if (!membership_.IsUnderWay()) {
    if (brings_save) cohort_.SetPeriodicSave(attach.periodic_save());
    ledger_.SetDescription(attach.spec().description());
  } else if (brings_save) {
    // A late joiner may yet find that it does not fit, so its setting waits for its first step.
    trainer.periodic_save = attach.periodic_save();
  }
  if (!membership_.HasIncumbents()) {
    trainer.must_follow = cohort_.MustFollow(attach);
    // What an earlier launch left free on its GPUs says nothing about this one.
    if (state_.has_weights) trainer.gpu_allowance.set_bytes(attach.gpu_limits().allowance_bytes());
  }
  readers_.SetStepTimeout(std::ranges::min(membership_.All(), {}, &Trainer::timeout)->timeout);
  return absl::OkStatus();
}

absl::Status Admissions::CheckCohort(const v1::Attach& attach) {
  if (!attach.cohort().empty()) {
    if (attach.cohort() == cohort_.id()) return absl::OkStatus();
    return Refused("another launch has taken over job '", setup_.name, "'");
  }
  if (membership_.empty() && TakesOver(attach, membership_.returning())) {
    // Dropped trainers may yet wake. An elastic launch with their settings keeps their cohort.
    const bool is_alike = attach.elastic() && !cohort_.id().empty() &&
                          cohort_.CheckJoiner(attach).ok() && !cohort_.MustFollow(attach);
    cohort_ = Cohort(is_alike ? cohort_.id() : context_.new_id());
    membership_.StopAwaitingReturns();
    saves_.ForgetPeriodicError();
  }
  return membership_.HasIncumbents() ? absl::OkStatus() : cohort_.CheckJoiner(attach);
}

absl::Status Admissions::OnConnected(Trainer& trainer, const v1::Connected& connected) {
  if (connected.transports_size() != setup_.placement.daemons_size()) {
    return Invalid("Connected needs one transport for each daemon");
  }
  for (const std::string& name : connected.transports()) {
    ZEROD_RETURN_IF_ERROR(CheckName("a transport", name));
  }
  trainer.transports.assign(connected.transports().begin(), connected.transports().end());
  last_forced_ = trainer.forced_transport;
  return absl::OkStatus();
}

void Admissions::FailLaunch(const std::string& launch, const absl::Status& why) {
  context_.failed_launches.Remember({setup_.owner(), setup_.name, launch, why});
  for (const Trainer* joiner : std::vector(membership_.joiners())) {
    if (joiner->launch == launch && !joiner->returns) membership_.Dismiss(*joiner, why);
  }
}

void Admissions::RefuseOutdated(uint64_t step) {
  for (const Trainer* joiner : std::vector(membership_.joiners())) {
    const std::optional<v1::Stamp>& left_at = joiner->resumes_at;
    if (!left_at || (left_at->step() == step && left_at->term() >= state_.written_term)) continue;
    membership_.Dismiss(*joiner, Refused("job '", setup_.name, "' has other weights now"));
  }
}

std::vector<Trainer*> Admissions::Admit() {
  const bool has_members = !membership_.members().empty();
  std::vector<Trainer*> admitted = membership_.Admit();
  has_admitted_ |= has_members && !admitted.empty();
  const bool has_incumbents = has_members || std::ranges::any_of(admitted, &Trainer::returns);
  for (Trainer* trainer : admitted) trainer->found_others = has_incumbents && state_.has_weights;
  return admitted;
}

std::vector<Trainer*> Admissions::AdmitResuming() {
  const auto resumes = [](const Trainer* joiner) { return joiner->resumes_at.has_value(); };
  if (membership_.members().empty() || std::ranges::none_of(membership_.joiners(), resumes))
    return {};
  return membership_.Admit(/*only_resuming=*/true);
}

std::vector<Trainer*> Admissions::AdmitAtDecision(v1::Outcome outcome, bool has_room) {
  const bool counts = outcome != v1::OUTCOME_VOID;
  if (counts || membership_.members().empty()) has_admitted_ = false;
  if (counts) {
    RefuseOutdated(state_.progress.step() + 1);
    for (Trainer* member : membership_.members()) {
      if (auto own = std::exchange(member->periodic_save, {}))
        cohort_.SetPeriodicSave(*std::move(own));
    }
  }
  return has_room && !has_admitted_ ? Admit() : std::vector<Trainer*>();
}

void Admissions::Welcome(const std::vector<Trainer*>& admitted) {
  ledger_.CountAdmissions(admitted.size());
  for (const Trainer* trainer : admitted) {
    outbox_.Note(LogLevel::kInfo, "job '", setup_.name, "': ", trainer->Name(), " joined at step ",
                 state_.progress.step());
    *To(*trainer).mutable_admitted() = AdmissionOf(*trainer);
  }
}

v1::Admitted Admissions::AdmissionOf(const Trainer& member) const {
  v1::Admitted message;
  message.set_member_id(member.member_id);
  *message.mutable_placement() = setup_.placement;
  message.set_needs_weights(!state_.has_weights && state_.checkpoint.empty());
  if (!state_.has_weights) message.set_restore_from(state_.checkpoint);
  *message.mutable_lineage() = state_.lineage;
  message.set_is_resumed(state_.progress.step() > 0 || state_.has_loaded || member.found_others ||
                         !message.restore_from().empty());
  *message.mutable_seat() = membership_.SeatOf(member);
  message.set_cohort(cohort_.id());
  message.set_must_follow(member.must_follow);
  message.set_is_durable(setup_.is_durable);
  *message.mutable_progress() = state_.progress;
  *message.mutable_last_step() = state_.last_step;
  message.set_trainers(membership_.members().size());
  message.set_tier(setup_.tier);
  for (const JobSetup::Shard& shard : setup_.shards) *message.add_shards() = shard.size;
  *message.mutable_unwritten() = state_.unwritten.ToProto();
  message.mutable_update_counts()->Add(state_.update_counts.begin(), state_.update_counts.end());
  if (setup_.spec.has_rule()) *message.mutable_rule() = setup_.spec.rule();
  *message.mutable_group_rules() = setup_.spec.group_rules();
  return message;
}

}  // namespace zerod::server
