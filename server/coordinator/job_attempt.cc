// The transitions of a job's ledger.
#include <algorithm>

#include "common/messages.h"
#include "common/status.h"
#include "server/coordinator/agreement.h"
#include "server/coordinator/job.h"

namespace zerod::server {

void Job::Advance() {
  while (!ended() && Transition()) {
  }
}

bool Job::Transition() {
  if (membership_.empty() && (setup_.ephemeral || !has_weights_)) {
    End(absl::OkStatus());
    return false;
  }
  const std::vector<Trainer*>& members = membership_.members();
  const auto awaits_a_shard = [&] {
    return std::any_of(setup_.shards.begin(), setup_.shards.end(),
                       [](const Shard& shard) { return shard.awaited; });
  };
  switch (phase_) {
    case Phase::kAllocating:
      if (awaits_a_shard()) return false;
      Enter(Phase::kGathering);
      return true;
    case Phase::kGathering: {
      if (!membership_.HasQuorum()) return false;
      stamp_.set_attempt(stamp_.attempt() + 1);
      const std::vector<Trainer*> admitted = membership_.Admit();
      SendRoster();
      Welcome(admitted);
      Enter(Phase::kComputing);
      return true;
    }
    case Phase::kComputing:
      if (membership_.AnyMemberIs(State::kComputing)) return false;
      if (membership_.AnyMemberIs(State::kOffering)) {
        BeginWrite();
      } else if (doom_ || members.empty()) {
        // Only once all have sealed, so that the members stay in step with each other.
        Conclude(doom_.value_or(Verdict()));
      } else {
        Measure();
      }
      return true;
    case Phase::kWriting:
      if (membership_.AnyMemberIs(State::kWriting)) return false;
      GrantOrFinishWrite();
      return true;
    case Phase::kMeasuring:
      if (members.empty()) break;
      if (awaits_a_shard()) return false;
      AnnounceNorm();
      return true;
    case Phase::kCommitting:
      if (members.empty()) break;
      if (!std::all_of(members.begin(), members.end(),
                       [](const Trainer* member) { return member->commit.has_value(); })) {
        return false;
      }
      Conclude(Judge());
      return true;
    case Phase::kEnded:
      return false;
  }
  Conclude(Verdict());
  return true;
}

void Job::Enter(Phase phase) {
  phase_ = phase;
  for (Trainer* member : membership_.members()) member->waited = absl::ZeroDuration();
}

void Job::Doom(const std::string& reason, const absl::Status& error) {
  if (!doom_) doom_ = Verdict{.reason = reason};
  doom_->error.Update(error);
}

void Job::BeginWrite() {
  offered_ = {};
  for (Trainer* member : membership_.members()) {
    if (member->state != State::kOffering) continue;
    offered_.Add(member->offer);
    member->Become(State::kWritten);
  }
  unwritten_ = offered_;
  for (const Trainer* member : membership_.members()) {
    if (member->state != State::kSealed) continue;
    const std::vector<uint32_t> ids = offered_.Ids();
    Doom(absl::StrCat(ids.empty() ? "a tensor" : "'" + setup_.layout.tensors()[ids[0]].name() + "'",
                      " was changed by some trainers, but not by ", member->Name(),
                      ", which computed on the old weights"));
    doom_->changed.Add(offered_);
    break;
  }
  Enter(Phase::kWriting);
}

void Job::GrantOrFinishWrite() {
  // A new term fences off a writer that was lost, and may yet wake.
  stamp_.set_term(stamp_.term() + 1);
  // A first upload is discarded with its last uploader, and the joiners start afresh.
  if (!has_weights_ && !unwritten_.Empty() && membership_.members().empty()) {
    return Enter(Phase::kComputing);
  }
  TensorSet orphans = unwritten_;
  for (Trainer* member : membership_.members()) {
    if (member->state != State::kWritten) continue;
    member->grant = member->offer.Intersect(orphans);
    orphans.Remove(member->grant);
  }
  unwritten_.Remove(orphans);
  const bool finished = unwritten_.Empty();
  if (finished && !std::exchange(has_weights_, true)) doom_.reset();  // nobody can have pushed yet
  for (Trainer* member : membership_.members()) {
    if (member->state != State::kWritten) continue;
    if (finished) {
      member->Become(State::kComputing);
      *To(*member).mutable_written()->mutable_tensors() = offered_.ToProto();
    } else if (!member->grant.Empty()) {
      member->Become(State::kWriting);
      *To(*member).mutable_write_grant()->mutable_tensors() = member->grant.ToProto();
    }
  }
  SendRoster(orphans);
  Enter(finished ? Phase::kComputing : Phase::kWriting);
}

// From here on every push is in, so losing a member no longer makes the attempt void.
void Job::Measure() {
  const std::vector<Trainer*>& members = membership_.members();
  double weight = 0;
  for (const Trainer* member : members) weight += member->weight;
  tally_ = Tally(weight);
  buffer_source_ = members.front()->member_id;
  contributors_ = members.size();
  for (Shard& shard : setup_.shards) shard.awaited = true;
  v1::DaemonCommand command;
  command.mutable_measure();
  ToShards(std::move(command));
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
    if (const auto difference = CommitDifference(*first.commit, *member->commit)) {
      const std::string reason =
          absl::StrCat(first.Name(), " and ", member->Name(), " disagree on ", *difference);
      return {.reason = reason, .error = Refused(reason)};
    }
  }
  return tally_.Judge(setup_.layout, first.commit->max_norm());
}

void Job::Conclude(const Verdict& verdict) {
  const std::vector<Trainer*> members = membership_.members();
  const uint64_t attempt = stamp_.attempt();
  stamp_.set_attempt(attempt + 1);
  const std::vector<Trainer*> admitted = membership_.Admit();
  if (verdict.outcome == v1::OUTCOME_VOID) {
    contributors_ = members.size();
    if (!members.empty()) {
      outbox_.Note(LogLevel::kWarning, "job '", name(), "': an attempt at step ",
                   progress_.step() + 1, " is void: ", verdict.reason);
    }
    SendRoster();
  } else {
    const v1::Commit& commit = *members.front()->commit;
    progress_.set_step(progress_.step() + 1);
    progress_.set_skipped_steps(progress_.skipped_steps() +
                                (verdict.outcome == v1::OUTCOME_SKIPPED ? 1 : 0));
    progress_.set_last_outcome(verdict.outcome);
    progress_.set_client_state(commit.client_state());
    v1::DaemonCommand command;
    v1::Update& update = *command.mutable_update();
    update.set_attempt(attempt);
    *update.mutable_tensors() = verdict.changed.ToProto();
    update.set_sum_factor(verdict.sum_factor);
    *update.mutable_groups() = commit.groups();
    update.set_buffer_source(buffer_source_);
    *update.mutable_roster() = Roster();
    ToShards(std::move(command));
  }

  v1::Decision decision;
  decision.set_outcome(verdict.outcome);
  decision.set_step(progress_.step());
  decision.set_grad_norm(verdict.grad_norm);
  decision.set_trainers(contributors_);
  *decision.mutable_changed() = verdict.changed.ToProto();
  decision.set_reason(verdict.reason);
  if (!verdict.error.ok()) *decision.mutable_error() = ToProto(verdict.error);
  for (Trainer* member : members) {
    member->Become(State::kComputing);
    member->commit.reset();
    *To(*member).mutable_decision() = decision;
  }
  Welcome(admitted);
  for (Shard& shard : setup_.shards) shard.awaited = false;
  doom_.reset();
  Enter(membership_.members().empty() ? Phase::kGathering : Phase::kComputing);
}

void Job::Welcome(const std::vector<Trainer*>& admitted) {
  for (const Trainer* trainer : admitted) {
    outbox_.Note(LogLevel::kInfo, "job '", name(), "': ", trainer->Name(), " joined at step ",
                 progress_.step());
    v1::Admitted& message = *To(*trainer).mutable_admitted();
    message.set_member_id(trainer->member_id);
    *message.mutable_placement() = setup_.placement;
    message.set_needs_weights(!has_weights_);
    *message.mutable_progress() = progress_;
    message.set_trainers(membership_.members().size());
  }
}

v1::Roster Job::Roster() const {
  v1::Roster roster;
  for (const Trainer* member : membership_.members()) {
    if (member->state == State::kWriting) roster.add_writers(member->member_id);
  }
  // A job is unreadable until its first write is done.
  if (!has_weights_ && roster.writers().empty()) return roster;
  for (const Trainer* member : membership_.members()) roster.add_members(member->member_id);
  return roster;
}

void Job::SendRoster(const TensorSet& revert) {
  v1::DaemonCommand command;
  *command.mutable_roster() = Roster();
  if (!revert.Empty()) *command.mutable_roster()->mutable_revert() = revert.ToProto();
  ToShards(std::move(command));
}

}  // namespace zerod::server
