#include "server/coordinator/job/attempt.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "common/messages.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/job/agreement.h"

namespace zerod::server {
namespace {

Verdict GradientDisagreement(const Trainer& first, const Trainer& second) {
  const std::string reason = absl::StrCat(
      first.Name(), " and ", second.Name(),
      " have used the gradient differently; every trainer must clip, edit and drop it alike. "
      "Gradients of parameters outside the optimizer are not averaged, so leave those out of any "
      "clipping");
  return {.reason = reason, .error = Refused(reason)};
}

absl::Status PassesDisagreement(const Trainer& continuing, const Trainer& other) {
  return Refused(continuing.Name(), " has gone on with another backward pass, and ", other.Name(),
                 " has not. In a plain loop, all trainers must run the same number of them outside "
                 "no_sync(). With engine.backward or within no_sync(), one trainer alone may read "
                 "the gradient only after the step's last pass");
}

// Returns why the member's answer to the norm does not go with the Reopen of `first`, if so.
absl::Status CompareAnswers(const Trainer& first, const Trainer& member) {
  const v1::Reopen own = member.reopen.value_or(v1::Reopen());
  if (IsSameReopen(*first.reopen, own)) return absl::OkStatus();
  const bool continues = first.reopen->continues();
  // A rank of a team would be needed for its teammates' next pass.
  const bool is_idle = member.commit && member.weight == 0 && (member.team.empty() || !continues);
  if (is_idle) return absl::OkStatus();
  if (continues == own.continues()) return GradientDisagreement(first, member).error;
  return continues ? PassesDisagreement(first, member) : PassesDisagreement(member, first);
}

}  // namespace

void Attempt::Next() {
  ledger_.RaiseAttempt();
  void_.reset();
  first_with_norm_ = 0;
  has_released_turns_ = is_continued_ = false;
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

absl::Status Attempt::OnReopen(Trainer& member, const v1::Reopen& reopen) const {
  ZEROD_RETURN_IF_ERROR(CheckRevision(setup_.layout, reopen.revision()));
  member.reopen = reopen;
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

void Attempt::CheckEarlierSums(double weight) {
  if (sums_attempt_ != state_.stamp.attempt()) return;
  // Nobody has joined since, so the same number means the same members.
  if (membership_.members().size() != contributors_) {
    MarkVoid("a trainer left after its gradients had been measured");
  }
  if (void_ || kept_.Empty() || weight == tally_.weight()) return;
  MarkFailed(Refused("the gradient of '", setup_.layout.tensors()[kept_.Ids().front()].name(),
                     "' was kept from a step with the weight ", tally_.weight(),
                     ", but this step has the weight ", weight,
                     "; the same trainers must contribute to the steps of all optimizers"));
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
  if (weight) CheckEarlierSums(*weight);
  if (void_) return false;

  // From here on every push is in, so losing a member no longer makes the attempt void.
  const absl::Duration first = std::ranges::min(members, {}, &Trainer::ready)->ready;
  for (Trainer* member : members) {
    const absl::Duration late = member->ready - first;
    member->lateness = member->lateness.value_or(late) * 0.9 + late * 0.1;
  }
  tally_ = Tally(*weight);
  if (sums_attempt_ != state_.stamp.attempt()) kept_ = {};
  sums_attempt_ = state_.stamp.attempt();
  buffer_source_ = members.front()->member_id;
  contributors_ = members.size();
  v1::DaemonCommand command;
  if (setup_.replicas() > 1) measure_ = scrubber_.Next(setup_.layout, state_.progress.step());
  measure_.set_by_tensor(std::ranges::any_of(
      members, [](const Trainer* member) { return !member->commit || member->commit->has_use(); }));
  *command.mutable_measure() = measure_;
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
    *shards_.To(setup_.shards[shard].daemon).mutable_measure() = measure_;
  }
}

std::optional<std::string> Attempt::ForwardingError(size_t shard) const {
  const auto found = unforwarded_.find(shard);
  return found == unforwarded_.end() ? std::nullopt : std::optional(found->second.why);
}

bool Attempt::AnnounceNorm() {
  std::vector<PeerId> waiting;
  std::vector<uint64_t> ids;
  for (const Trainer* member : membership_.members()) {
    if (member->commit) continue;
    waiting.push_back(member->peer);
    ids.push_back(member->member_id);
  }
  if (waiting.empty()) return true;
  if (tally_.has_results()) {
    MarkFailed(Refused(membership_.Find(waiting.front())->Name(),
                       " has gone on with the gradient while others ran the optimizer on it; every "
                       "trainer must clip, edit and drop it alike"));
    return false;
  }
  first_with_norm_ = ids.front();
  v1::CoordinatorMessage& message =
      outbox_.to_many_trainers.emplace_back(waiting, v1::CoordinatorMessage()).second;
  *message.mutable_stamp() = state_.stamp;
  *message.mutable_norm() = tally_.Norms(setup_.layout);
  message.mutable_norm()->mutable_members()->Add(ids.begin(), ids.end());
  return true;
}

bool Attempt::IsAskedToReopen() const {
  return std::ranges::any_of(membership_.members(),
                             [](const Trainer* member) { return member->reopen.has_value(); });
}

bool Attempt::Reopen() {
  const std::vector<Trainer*>& members = membership_.members();
  const Trainer& first = **std::ranges::find_if(
      members, [](const Trainer* member) { return member->reopen.has_value(); });
  const v1::Reopen reopen = *first.reopen;
  for (const Trainer* member : members) {
    if (member->commit && !member->commit->abandon().empty()) {
      MarkVoid(absl::StrCat(member->Name(), " abandoned it: ", member->commit->abandon()));
      return false;
    }
    if (const absl::Status status = CompareAnswers(first, *member); !status.ok()) {
      MarkFailed(status);
      return false;
    }
  }
  is_continued_ = true;
  kept_.Remove(TensorSet(reopen.revision().cleared()));
  ledger_.RaiseTerm();  // This keeps the next pushes from overtaking the roster.
  if (reopen.restarts()) {
    ledger_.RaiseAttempt();
    ClearVoid();
  }
  v1::DaemonCommand command = RosterCommand();
  if (reopen.has_revision()) *command.mutable_roster()->mutable_revision() = reopen.revision();
  shards_.Tell(std::move(command));
  for (Trainer* member : members) {
    if (!std::exchange(member->reopen, std::nullopt)) continue;
    member->share.reset();
    member->holds_step |= !reopen.restarts();
    member->Become(Trainer::State::kComputing);
    To(*member).mutable_reopened();
  }
  return true;
}

const Trainer& Attempt::FirstContributor() const {
  const std::vector<Trainer*>& members = membership_.members();
  const auto found = std::ranges::find_if(members, &Trainer::weight);
  return found == members.end() ? *members.front() : **found;
}

// Only the first member that runs an optimizer knows what that does to the hyperparameters.
const Trainer* Attempt::StateOwner() const {
  const std::vector<Trainer*>& members = membership_.members();
  if (!tally_.has_results() || first_with_norm_ == 0) return members.front();
  const auto found = std::ranges::find(members, first_with_norm_, &Trainer::member_id);
  return found == members.end() ? nullptr : *found;
}

Verdict Attempt::CompareCommits() const {
  if (void_ && !void_->error.ok()) return *void_;
  const Trainer& first = *membership_.members().front();
  const Trainer& contributor = FirstContributor();
  const v1::GradientUse& use = contributor.commit->use();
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
    if (member->weight > 0 && !IsSameUse(use, member->commit->use())) {
      return GradientDisagreement(contributor, *member);
    }
  }
  // A member without a weight may have committed without knowing how the others use the gradient.
  if (measure_.by_tensor() && tally_.weight() > 0 && contributor.weight == 0) {
    return {.reason = "every trainer that had contributed to it has gone"};
  }
  const Trainer* const owner = StateOwner();
  if (owner == nullptr) return {.reason = "the first trainer that had run the optimizer has gone"};
  Verdict verdict = tally_.Judge(setup_.layout, first.commit->max_norm(),
                                 contributor.commit->has_use() ? &use : nullptr);
  verdict.commit = *first.commit;
  *verdict.commit.mutable_use() = use;
  verdict.commit.set_client_state(owner->commit->client_state());
  verdict.commit.set_restates(owner->commit->restates());
  verdict.state_owner = owner->member_id;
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
  if (!verdict.kept.Empty()) *update.mutable_kept() = verdict.kept.ToProto();
  std::set<float> of_gradients;
  for (const uint32_t tensor : verdict.changed.Ids()) {
    const float factor = FactorOf(verdict.commit.use(), tensor);
    update.add_update_counts(state_.update_counts[tensor] + 1);
    update.add_factors(factor);
    if (setup_.layout.tensors()[tensor].trainable()) of_gradients.insert(factor);
  }
  if (of_gradients.size() > 1) return update;
  // One factor for all, as from clipping, keeps the step's record short.
  if (!of_gradients.empty()) update.set_sum_factor(verdict.sum_factor * *of_gradients.begin());
  update.clear_factors();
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
  kept_ = verdict.kept;
  is_continued_ = !kept_.Empty();
  if (is_continued_) sums_attempt_ = state_.stamp.attempt();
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
  decision.set_keeps_sums(!verdict.kept.Empty());
  if (verdict.outcome == v1::OUTCOME_VOID && !verdict.changed.Empty()) {
    decision.mutable_update_counts()->Add(state_.update_counts.begin(), state_.update_counts.end());
  }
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
