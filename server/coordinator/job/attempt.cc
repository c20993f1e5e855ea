#include "server/coordinator/job/attempt.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/messages.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/job/agreement.h"

namespace zerod::server {

void Attempt::Next() {
  ledger_.RaiseAttempt();
  void_.reset();
  has_released_turns_ = false;
}

void Attempt::MarkVoid(const std::string& reason, const absl::Status& error,
                       const TensorSet& changed) {
  if (!void_) void_ = Verdict{.reason = reason};
  void_->error.Update(error);
  void_->changed.Add(changed);
}

void Attempt::ClearVoid() {
  if (!membership_.IsOrdered()) void_.reset();
}

v1::DaemonCommand Attempt::RosterCommand() const {
  v1::DaemonCommand command;
  v1::Roster& roster = *command.mutable_roster();
  roster.set_is_void(void_.has_value());
  for (const Trainer* member : membership_.members()) {
    if (member->state == Trainer::State::kWriting) roster.add_writers(member->member_id);
  }
  // A job is unreadable until its first write is done.
  if (!state_.has_weights && roster.writers().empty()) return command;
  for (const Trainer* member : membership_.members()) roster.add_members(member->member_id);
  return command;
}

void Attempt::ReleaseTurns() {
  if (void_ && membership_.IsOrdered() && !std::exchange(has_released_turns_, true)) SendRoster();
}

absl::Status Attempt::OnSeal(Trainer& member, const v1::Seal& seal, absl::Duration since_first) {
  ZEROD_RETURN_IF_ERROR(CheckSealedWeight(seal.weight()));
  if (seal.has_commit()) ZEROD_RETURN_IF_ERROR(OnCommit(member, seal.commit()));
  if (!seal.abandon().empty()) {
    ZEROD_RETURN_IF_ERROR(CheckName("the reason to abandon", seal.abandon()));
    MarkVoid(absl::StrCat(member.Name(), " abandoned it: ", seal.abandon()));
  }
  if (seal.has_share()) {
    ZEROD_RETURN_IF_ERROR(CheckShare(seal.share()));
    member.share = seal.share();
  } else if (membership_.IsOrdered()) {
    MarkVoid(member.Name() + " has no share of a step that is deterministic");
  }
  member.weight = seal.weight();
  const double waited_s = seal.waited_s() > 0 ? std::min(seal.waited_s(), 1e6) : 0;
  member.ready = since_first - absl::Seconds(waited_s);
  member.Become(Trainer::State::kSealed);
  return absl::OkStatus();
}

absl::Status Attempt::OnCommit(Trainer& member, const v1::Commit& commit) {
  ZEROD_RETURN_IF_ERROR(CheckCommit(setup_.layout, commit));
  member.commit = commit;
  return absl::OkStatus();
}

std::optional<double> Attempt::SealedWeight() const {
  double weight = 0;
  std::vector<const v1::Share*> shares;
  for (const Trainer* member : membership_.members()) {
    weight += member->weight;
    if (member->share) shares.push_back(&*member->share);
  }
  if (shares.empty()) return weight;
  return shares.size() == membership_.members().size() ? WeightOfShares(shares) : std::nullopt;
}

bool Attempt::Measure() {
  const std::vector<Trainer*>& members = membership_.members();
  if (members.empty()) return false;
  if (!state_.damage.ok()) MarkFailed(state_.damage);
  if (const Trainer* const member = membership_.MemberOfPartialTeam()) {
    MarkVoid("the team of " + member->Name() + " is not whole");
  }
  const std::optional<double> weight = SealedWeight();
  if (!weight) MarkVoid("some of its micro-batches were dealt to a trainer that has gone");
  if (void_) return false;

  // From here on every push is in, so losing a member no longer makes the attempt void.
  const absl::Duration first = std::ranges::min(members, {}, &Trainer::ready)->ready;
  for (Trainer* member : members) {
    const absl::Duration late = member->ready - first;
    member->lateness = member->lateness.value_or(late) * 0.9 + late * 0.1;
  }
  tally_ = Tally(*weight);
  buffer_source_ = members.front()->member_id;
  contributors_ = members.size();
  v1::DaemonCommand command;
  v1::Measure& measure = *command.mutable_measure();
  if (setup_.replicas() > 1) measure = scrubber_.Next(setup_.layout, state_.progress.step());
  shards_.Tell(std::move(command));
  shards_.AwaitAll();
  return true;
}

absl::Status Attempt::OnMeasurement(size_t shard, const v1::Measurement& measurement) {
  if (measurement.has_unforwarded()) {
    unforwarded_[shard] = {Printable(measurement.unforwarded().message())};
    return absl::OkStatus();
  }
  unforwarded_.erase(shard);
  ZEROD_RETURN_IF_ERROR(tally_.Add(setup_.layout, measurement));
  if (const absl::Status damage = scrubber_.Add(setup_, shard, measurement); !damage.ok()) {
    outbox_.Note(LogLevel::kError, "job '", setup_.name, "': ", damage.message());
    ledger_.MarkDamaged(damage);
    MarkFailed(damage);
  }
  shards_.NoteAnswer(shard);
  return absl::OkStatus();
}

void Attempt::RetryMeasure() {
  for (auto& [shard, unforwarded] : unforwarded_) {
    if (!std::exchange(unforwarded.is_due, false)) continue;
    *shards_.To(setup_.shards[shard].daemon).mutable_measure() = scrubber_.measure();
  }
}

std::optional<std::string> Attempt::ForwardingError(size_t shard) const {
  const auto found = unforwarded_.find(shard);
  return found == unforwarded_.end() ? std::nullopt : std::optional(found->second.why);
}

void Attempt::AnnounceNorm() {
  for (const Trainer* member : membership_.members()) {
    if (member->commit) continue;
    To(*member).mutable_norm()->set_grad_norm(tally_.GradNorm());
  }
}

Verdict Attempt::CompareCommits() const {
  if (void_ && !void_->error.ok()) return *void_;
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

bool Attempt::Judge() {
  verdict_ = CompareCommits();
  if (verdict_.outcome != v1::OUTCOME_APPLIED || !setup_.layout.schema().NeedsTensorNorms()) {
    return false;
  }
  v1::DaemonCommand command;
  *command.mutable_probe() = UpdateOf(verdict_);
  shards_.Tell(std::move(command));
  shards_.AwaitAll();
  return true;
}

absl::Status Attempt::OnTensorNorms(const v1::TensorNorms& norms) {
  return tally_.Add(setup_.layout, norms);
}

v1::Update Attempt::UpdateOf(const Verdict& verdict) const {
  v1::Update update;
  update.set_attempt(state_.stamp.attempt());
  *update.mutable_tensors() = verdict.changed.ToProto();
  update.set_sum_factor(verdict.sum_factor);
  *update.mutable_groups() = verdict.commit.groups();
  update.set_buffer_source(buffer_source_);
  for (const uint32_t tensor : verdict.changed.Ids()) {
    update.add_update_counts(state_.update_counts[tensor] + 1);
  }
  return update;
}

v1::Decision Attempt::Conclude(const Verdict& verdict, size_t members) {
  shards_.AwaitNone();
  unforwarded_.clear();
  if (verdict.outcome == v1::OUTCOME_VOID) {
    // When the last trainer leaves between steps, no work is lost.
    if (members > 0) {
      outbox_.Note(LogLevel::kWarning, "job '", setup_.name, "': an attempt at step ",
                   state_.progress.step() + 1, " is void: ", verdict.reason);
    }
    Next();
    SendRoster();
    return DecisionOf(verdict, members);
  }
  v1::DaemonCommand command;
  v1::Update& update = *command.mutable_update() = UpdateOf(verdict);
  if (setup_.layout.schema().NeedsTensorNorms()) tally_.AddTrustRatios(setup_.layout, update);
  ledger_.CountStep(verdict, contributors_);
  Next();
  *update.mutable_roster() = RosterCommand().roster();
  shards_.Announce(std::move(command));
  return DecisionOf(verdict, contributors_);
}

v1::Decision Attempt::DecisionOf(const Verdict& verdict, uint32_t trainers) const {
  v1::Decision decision;
  decision.set_outcome(verdict.outcome);
  decision.set_step(state_.progress.step());
  decision.set_grad_norm(verdict.grad_norm);
  decision.set_trainers(trainers);
  *decision.mutable_changed() = verdict.changed.ToProto();
  decision.set_reason(verdict.reason);
  if (!verdict.error.ok()) *decision.mutable_error() = ToProto(verdict.error);
  return decision;
}

void Attempt::RejectSeal(Trainer& member) {
  MarkVoid(member.team_loss);
  member.BeginAttempt(Trainer::State::kComputing);
  v1::Decision& decision = *To(member).mutable_decision();
  decision = DecisionOf({.reason = member.team_loss, .error = void_->error}, member.team_size);
  *decision.mutable_seat() = membership_.SeatOf(member);
}

}  // namespace zerod::server
