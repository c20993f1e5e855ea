// The transitions of a job's ledger.
#include <algorithm>
#include <array>

#include "common/messages.h"
#include "common/status.h"
#include "server/coordinator/agreement.h"
#include "server/coordinator/job.h"

namespace zerod::server {

void Job::Advance() {
  while (!ended() && Transition()) {
  }
  if (ended()) return;
  const bool is_open = phase_ == Phase::kComputing && membership_.IsOrdered();
  if (doom_ && is_open && !std::exchange(doom_is_announced_, true)) SendRoster();
  const bool changing = phase_ == Phase::kWriting || phase_ == Phase::kAmending ||
                        phase_ == Phase::kMoving || phase_ == Phase::kSuspended;
  readers_.Advance(/*whole=*/has_weights_ && added_.Empty() && !changing && stopping_.empty() &&
                   !HasLostShard());
  clock_.NoteSaves(readers_.published(), context_.now());
  StoreRecord();
}

bool Job::Transition() {
  if (IsSpent()) {
    End(absl::OkStatus());
    return false;
  }
  const bool is_held = !departures_.empty() && membership_.IsStepHeld(setup_.leases.lease);
  if (const std::optional<Departure> departure = departures_.TakeDue(is_held)) {
    LetGo(*departure);
    return true;
  }
  RefuseResuming(record_.stamp.step());
  const std::vector<Trainer*>& members = membership_.members();
  switch (phase_) {
    case Phase::kAllocating:
      if (!awaited_shards_.empty()) return false;
      Enter(Phase::kGathering);
      return true;
    case Phase::kGathering:
      if (HasLostShard()) {
        Regroup();
      } else if (!stopping_.empty() && has_weights_) {
        Park();
      } else if (PlanMove()) {
        Enter(Phase::kMoving);
      } else if (!departures_.has_resigned() && membership_.HasQuorum() &&
                 trainers() >= returning_) {
        OpenAttempt();
      } else {
        return false;
      }
      return true;
    case Phase::kComputing:
      if (AdmitResuming()) return true;
      if (membership_.AnyMemberIs(State::kComputing)) return false;
      if (!members.empty() && membership_.HasVacancy()) return false;
      if (membership_.AnyMemberIs(State::kAmending)) {
        BeginAmendment();
      } else if (membership_.AnyMemberIs(State::kOffering)) {
        if (journal_.is_busy()) return false;
        BeginWrite();
      } else if (!record_.damage.ok() && !members.empty() && (!doom_ || doom_->error.ok())) {
        Doom(std::string(record_.damage.message()), record_.damage);
      } else if (doom_ || members.empty()) {
        // Only once all have sealed, so that the members stay in step with each other.
        Conclude(doom_.value_or(Verdict()));
      } else if (const Trainer* const member = membership_.MemberOfPartialTeam()) {
        Doom("the team of " + member->Name() + " is not whole");
      } else if (const std::optional<double> weight = SealedWeight()) {
        Measure(*weight);
      } else {
        Doom("some of its micro-batches were dealt to a trainer that has gone");
      }
      return true;
    case Phase::kWriting:
      if (membership_.AnyMemberIs(State::kWriting)) return false;
      GrantOrFinishWrite();
      return true;
    case Phase::kMeasuring:
      if (members.empty()) break;
      if (!awaited_shards_.empty()) return false;
      AnnounceNorm();
      return true;
    case Phase::kCommitting:
      if (members.empty()) break;
      if (!std::all_of(members.begin(), members.end(),
                       [](const Trainer* member) { return member->commit.has_value(); })) {
        return false;
      }
      Decide(Judge());
      return true;
    case Phase::kProbing:
      if (members.empty()) break;
      if (!awaited_shards_.empty()) return false;
      Conclude(std::exchange(probed_, {}));
      return true;
    case Phase::kAmending:
      return AdvanceAmendment();
    case Phase::kMoving:
      return AdvanceMove();
    case Phase::kSuspended:
      return Resume();
    case Phase::kEnded:
      return false;
  }
  Conclude(Verdict());
  return true;
}

void Job::Enter(Phase phase) {
  using enum StepClock::Phase;
  // In the order of Phase.
  constexpr std::array kTimedAs{kStopped, kStopped, kCompute, kOther,   kMeasure, kCommit,
                                kCommit,  kOther,   kOther,   kStopped, kStopped};
  clock_.Enter(kTimedAs.at(static_cast<size_t>(phase)), context_.now());
  phase_ = phase;
  for (Trainer* member : membership_.members()) member->waited = absl::ZeroDuration();
}

void Job::Doom(const std::string& reason, const absl::Status& error) {
  if (!doom_) doom_ = Verdict{.reason = reason};
  doom_->error.Update(error);
}

void Job::Forgive() {
  if (!membership_.IsOrdered()) doom_.reset();
}

void Job::OpenAttempt() {
  record_.stamp.set_attempt(record_.stamp.attempt() + 1);
  doom_.reset();
  doom_is_announced_ = false;
  returning_ = 0;
  const std::vector<Trainer*> stayed = membership_.members();
  const std::vector<Trainer*> admitted = AdmitJoiners();
  SendRoster();
  for (Trainer* member : stayed) {
    member->Become(State::kComputing);
    if (!member->is_displaced) *To(*member).mutable_admitted() = Admission(*member);
  }
  Welcome(admitted);
  Enter(Phase::kComputing);
}

std::optional<double> Job::SealedWeight() const {
  double weight = 0;
  std::vector<const v1::Share*> shares;
  for (const Trainer* member : membership_.members()) {
    weight += member->weight;
    if (member->share) shares.push_back(&*member->share);
  }
  if (shares.empty()) return weight;
  return shares.size() == membership_.members().size() ? WeightOfShares(shares) : std::nullopt;
}

// From here on every push is in, so losing a member no longer makes the attempt void.
void Job::Measure(double weight) {
  const std::vector<Trainer*>& members = membership_.members();
  const absl::Duration first = std::ranges::min(members, {}, &Trainer::ready)->ready;
  for (Trainer* member : members) {
    const absl::Duration late = member->ready - first;
    member->lateness = member->lateness.value_or(late) * 0.9 + late * 0.1;
  }
  tally_ = Tally(weight);
  buffer_source_ = members.front()->member_id;
  contributors_ = members.size();
  v1::DaemonCommand command;
  *command.mutable_measure() = setup_.replicas() > 1
                                   ? scrubber_.Next(setup_.layout, record_.progress.step())
                                   : v1::Measure();
  AskShards(std::move(command));
  Enter(Phase::kMeasuring);
}

void Job::AnnounceNorm() {
  for (const Trainer* member : membership_.members()) {
    if (!member->commit) To(*member).mutable_norm()->set_grad_norm(tally_.GradNorm());
  }
  Enter(Phase::kCommitting);
}

Verdict Job::Judge() const {
  if (doom_ && !doom_->error.ok()) return *doom_;
  const Trainer& first = *membership_.members().front();
  for (const Trainer* member : membership_.members()) {
    if (const std::string& reason = member->commit->abandon(); !reason.empty()) {
      return {.reason = absl::StrCat(member->Name(), " abandoned it: ", reason)};
    }
    if (member->share && member->share->micro_batches().empty()) continue;
    if (const auto difference = CommitDifference(*first.commit, *member->commit)) {
      const std::string reason =
          absl::StrCat(first.Name(), " and ", member->Name(), " disagree on ", *difference);
      return {.reason = reason, .error = Refused(reason)};
    }
  }
  Verdict verdict = tally_.Judge(setup_.layout, first.commit->max_norm());
  verdict.commit = *first.commit;
  return verdict;
}

void Job::Decide(Verdict verdict) {
  if (verdict.outcome != v1::OUTCOME_APPLIED ||
      setup_.layout.rule().scope() != v1::Rule::SCOPE_TENSOR_NORMS) {
    return Conclude(verdict);
  }
  v1::DaemonCommand command;
  *command.mutable_probe() = Draft(verdict);
  AskShards(std::move(command));
  probed_ = std::move(verdict);
  Enter(Phase::kProbing);
}

v1::Update Job::Draft(const Verdict& verdict) const {
  v1::Update update;
  update.set_attempt(record_.stamp.attempt());
  *update.mutable_tensors() = verdict.changed.ToProto();
  update.set_sum_factor(verdict.sum_factor);
  *update.mutable_groups() = verdict.commit.groups();
  update.set_buffer_source(buffer_source_);
  for (uint32_t tensor : verdict.changed.Ids()) {
    update.add_update_counts(record_.update_counts[tensor] + 1);
  }
  return update;
}

void Job::Conclude(const Verdict& verdict) {
  const std::vector<Trainer*> members = membership_.members();
  // When the last trainer leaves between steps, no attempt is lost.
  clock_.Conclude(verdict.outcome, !members.empty(), context_.now());
  v1::DaemonCommand command;
  v1::Update& update = *command.mutable_update() = Draft(verdict);
  record_.stamp.set_attempt(record_.stamp.attempt() + 1);
  doom_.reset();
  doom_is_announced_ = false;
  const bool moves = !members.empty() && departures_.empty() && PlanMove();
  if (verdict.outcome != v1::OUTCOME_VOID || members.empty()) has_admitted_ = false;
  if (verdict.outcome != v1::OUTCOME_VOID) RefuseResuming(record_.progress.step() + 1);
  const bool admits = !moves && MayAdmit() && !has_admitted_;
  const std::vector<Trainer*> admitted = admits ? AdmitJoiners() : std::vector<Trainer*>();
  if (verdict.outcome == v1::OUTCOME_VOID) {
    contributors_ = members.size();
    if (!members.empty()) {
      outbox_.Note(LogLevel::kWarning, "job '", name(), "': an attempt at step ",
                   record_.progress.step() + 1, " is void: ", verdict.reason);
    }
    SendRoster();
  } else {
    record_.progress.set_step(record_.progress.step() + 1);
    record_.stamp.set_step(record_.progress.step());
    record_.progress.set_skipped_steps(record_.progress.skipped_steps() +
                                       (verdict.outcome == v1::OUTCOME_SKIPPED ? 1 : 0));
    record_.progress.set_last_outcome(verdict.outcome);
    record_.last_step.set_attempt(update.attempt());
    record_.last_step.set_grad_norm(verdict.grad_norm);
    record_.last_step.set_trainers(contributors_);
    record_.progress.set_client_state(verdict.commit.client_state());
    if (!verdict.commit.description().empty()) SetDescription(verdict.commit.description());
    *update.mutable_roster() = Roster();
    for (uint32_t tensor : verdict.changed.Ids()) {
      ++record_.update_counts[tensor];
      const auto& group = update.groups(static_cast<int>(setup_.layout.tensors()[tensor].group()));
      if (group.has_lamb()) update.add_trust_ratios(tally_.TrustRatio(tensor, group.lamb()));
    }
    Announce(std::move(command));
    for (Trainer* member : members) {
      if (auto own = std::exchange(member->periodic_save, {}))
        cohort_.SetPeriodicSave(*std::move(own));
    }
    const std::optional<v1::PeriodicSave>& periodic = cohort_.periodic_save();
    const bool is_unprotected = readers_.TakeCheckpointLost() && checkpoint_.empty();
    if (periodic && (is_unprotected || record_.progress.step() % periodic->every_steps() == 0)) {
      readers_.SavePeriodic(*periodic);
    }
  }

  v1::Decision decision;
  decision.set_outcome(verdict.outcome);
  decision.set_step(record_.progress.step());
  decision.set_grad_norm(verdict.grad_norm);
  decision.set_trainers(contributors_);
  *decision.mutable_changed() = verdict.changed.ToProto();
  decision.set_reason(verdict.reason);
  if (!members.empty()) decision.set_warning(readers_.TakeWarning());
  if (!verdict.error.ok()) *decision.mutable_error() = ToProto(verdict.error);
  decision.set_moves(moves);
  for (Trainer* member : members) {
    member->BeginAttempt(moves ? State::kMoving : State::kComputing);
    *decision.mutable_seat() = membership_.SeatOf(*member);
    *To(*member).mutable_decision() = decision;
  }
  Welcome(admitted);
  awaited_shards_.clear();
  unforwarded_.clear();
  Enter(moves                           ? Phase::kMoving
        : membership_.members().empty() ? Phase::kGathering
                                        : Phase::kComputing);
  for (Trainer* member : members) {
    if (member->team_loss.empty() || verdict.outcome == v1::OUTCOME_VOID) continue;
    Sideline(*member, absl::StatusCode::kUnavailable);
  }
}

bool Job::MayAdmit() const {
  return stopping_.empty() && !departures_.has_resigned() && !HasLostShard();
}

bool Job::AdmitResuming() {
  const auto resumes = [](const Trainer* joiner) { return joiner->resumes_at.has_value(); };
  // Without members, the sums may be those of trainers that were sent away.
  if (membership_.members().empty() || !MayAdmit() ||
      std::ranges::none_of(membership_.joiners(), resumes)) {
    return false;
  }
  const std::vector<Trainer*> admitted = membership_.Admit(/*only_resuming=*/true);
  SendRoster();
  Welcome(admitted);
  return true;
}

void Job::RefuseResuming(uint64_t step) {
  for (const Trainer* joiner : std::vector(membership_.joiners())) {
    const std::optional<v1::Stamp>& left_at = joiner->resumes_at;
    if (!left_at || (left_at->step() == step && left_at->term() >= record_.written_term)) continue;
    outbox_.ended.emplace_back(joiner->peer, Refused("job '", name(), "' has other weights now"));
    membership_.Erase(joiner->peer);
  }
}

std::vector<Trainer*> Job::AdmitJoiners() {
  const bool has_members = !membership_.members().empty();
  std::vector<Trainer*> admitted = membership_.Admit();
  has_admitted_ |= has_members && !admitted.empty();
  const bool has_incumbents = has_members || std::ranges::any_of(admitted, &Trainer::returns);
  for (Trainer* trainer : admitted) trainer->found_others = has_incumbents && has_weights_;
  return admitted;
}

void Job::Welcome(const std::vector<Trainer*>& admitted) {
  record_.admissions += admitted.size();
  for (const Trainer* trainer : admitted) {
    outbox_.Note(LogLevel::kInfo, "job '", name(), "': ", trainer->Name(), " joined at step ",
                 record_.progress.step());
    *To(*trainer).mutable_admitted() = Admission(*trainer);
  }
}

v1::Admitted Job::Admission(const Trainer& member) const {
  v1::Admitted message;
  message.set_member_id(member.member_id);
  *message.mutable_placement() = setup_.placement;
  message.set_needs_weights(!has_weights_ && checkpoint_.empty());
  if (!has_weights_) message.set_restore_from(checkpoint_);
  *message.mutable_lineage() = record_.lineage;
  message.set_is_resumed(record_.progress.step() > 0 || record_.has_loaded || member.found_others ||
                         !message.restore_from().empty());
  *message.mutable_seat() = membership_.SeatOf(member);
  message.set_cohort(cohort_.id());
  message.set_must_follow(member.must_follow);
  message.set_takes_holds(true);
  message.set_is_durable(setup_.is_durable);
  *message.mutable_progress() = record_.progress;
  *message.mutable_last_step() = record_.last_step;
  message.set_trainers(membership_.members().size());
  message.set_tier(setup_.tier);
  for (const JobSetup::Shard& shard : setup_.shards) *message.add_shards() = shard.size;
  *message.mutable_unwritten() = added_.ToProto();
  return message;
}

v1::Roster Job::Roster() const {
  v1::Roster roster;
  roster.set_is_void(doom_.has_value());
  if (move_ && move_->stage == Move::Stage::kFetching) roster.add_members(0);
  for (const Trainer* member : membership_.members()) {
    if (member->state == State::kWriting) roster.add_writers(member->member_id);
  }
  // A job is unreadable until its first write is done.
  if (!has_weights_ && roster.writers().empty()) return roster;
  for (const Trainer* member : membership_.members()) roster.add_members(member->member_id);
  return roster;
}

v1::DaemonCommand Job::RosterCommand(const TensorSet& revert) const {
  v1::DaemonCommand command;
  *command.mutable_roster() = Roster();
  if (!revert.Empty()) *command.mutable_roster()->mutable_revert() = revert.ToProto();
  return command;
}

}  // namespace zerod::server
