#include "server/coordinator/job/job.h"

#include <algorithm>
#include <array>
#include <utility>

#include "common/footprint.h"
#include "common/messages.h"
#include "common/status.h"

namespace zerod::server {

Job::Job(JobSetup setup, const JobContext& context, const v1::StoredJob& earlier)
    : context_(context),
      ledger_(setup, earlier, context_.new_id, outbox_),
      shards_(std::move(setup), state().has_weights ? Journal(earlier.parked()) : Journal(),
              state(), outbox_),
      membership_(shards_.setup().leases.lease, outbox_, earlier.parked().last_member_id()),
      admissions_(common_, saves_, earlier),
      recovery_(common_, reconfiguration_, mover_, earlier.parked().is_live(),
                [this](const absl::Status& why) { LoseState(why); }) {
  membership_.AwaitReturns(earlier.trainers());
  if (!state().has_weights) {
    shards_.Create(shards_.setup(), shards_.setup().Daemons());
    shards_.AwaitAll();
    return;
  }
  phase_ = JobPhase::kSuspended;
  ledger_.Store(Inputs());
}

absl::Status Job::Attach(PeerId peer, const v1::Attach& attach) {
  absl::Status status = admissions_.OnAttach(peer, attach);
  Advance();
  return status;
}

void Job::ExpireLapsed() {
  while (!setup().ephemeral) {
    const std::vector<Trainer*> all = membership_.All();
    const auto lapsed = std::ranges::find_if(
        all, [&](const Trainer* trainer) { return trainer->silent >= setup().leases.lease; });
    if (lapsed == all.end()) return;
    Lose((*lapsed)->peer, absl::AbortedError("its lease lapsed, and another trainer came"));
  }
}

void Job::OnTrainer(PeerId peer, const v1::TrainerMessage& message) {
  Trainer& trainer = *membership_.Find(peer);
  trainer.silent = absl::ZeroDuration();
  if (const absl::Status status = Route(trainer, message); !status.ok()) {
    removals_.Remove(trainer, status);
  }
  Advance();
}

absl::Status Job::Route(Trainer& trainer, const v1::TrainerMessage& message) {
  const bool is_computing = trainer.state == Trainer::State::kComputing;
  const bool owes_commit = phase_ == JobPhase::kCommitting &&
                           trainer.state == Trainer::State::kSealed && !trainer.commit &&
                           !trainer.reopen;
  const auto expect = [&](bool is_expected, const char* what) {
    if (!is_expected) return Refused(what, " came out of order");
    if (!trainer.team_loss.empty() && is_computing &&
        !(message.has_seal() && membership_.HasOnlyTeamOf(trainer))) {
      return Unavailable("a trainer of its team has left");
    }
    if (SameStamp(message.stamp(), state().stamp)) return absl::OkStatus();
    return Fail(absl::StatusCode::kAborted, what, " came with a stale stamp");
  };
  if (trainer.is_displaced && !message.has_heartbeat() && !message.has_leave()) {
    return Unavailable("the coordinator has moved job '", name(), "'");
  }
  const PeerId peer = trainer.peer;
  switch (message.body_case()) {
    case v1::TrainerMessage::kHeartbeat: {
      trainer.awaits_turn = trainer.deterministic && message.heartbeat().awaits_turn();
      v1::HeartbeatReply& reply = membership_.Notify(trainer);
      if (trainer.IsWaiting(phase_)) reply.set_waiting_for(waits_.Phrase());
      return absl::OkStatus();
    }
    case v1::TrainerMessage::kHold:
      if (!is_computing) return Refused("Hold came out of order");
      trainer.holds_step = true;
      outbox_.ToTrainer(peer, state().stamp)
          .mutable_held()
          ->set_trainers(membership_.members().size());
      return absl::OkStatus();
    case v1::TrainerMessage::kConnected:
      return admissions_.OnConnected(trainer, message.connected());
    case v1::TrainerMessage::kBeginWrite:
      ZEROD_RETURN_IF_ERROR(expect(is_computing, "BeginWrite"));
      return write_round_.OnBeginWrite(trainer, message.begin_write());
    case v1::TrainerMessage::kEndWrite:
      ZEROD_RETURN_IF_ERROR(expect(trainer.state == Trainer::State::kWriting, "EndWrite"));
      return write_round_.OnEndWrite(trainer, message.end_write());
    case v1::TrainerMessage::kSeal:
      ZEROD_RETURN_IF_ERROR(expect(is_computing && state().HasAllValues(), "Seal"));
      trainer.gpu_allowance = message.gpu_allowance();
      ZEROD_RETURN_IF_ERROR(
          attempt_.OnSeal(trainer, message.seal(), clock_.NoteSeal(context_.now())));
      if (!trainer.team_loss.empty()) removals_.Exclude(trainer);
      return absl::OkStatus();
    case v1::TrainerMessage::kAmend:
      ZEROD_RETURN_IF_ERROR(expect(is_computing && state().HasAllValues(), "Amend"));
      trainer.gpu_allowance = message.gpu_allowance();
      return amendment_.OnAmend(trainer, message.amend());
    case v1::TrainerMessage::kCommit:
      ZEROD_RETURN_IF_ERROR(expect(owes_commit, "Commit"));
      return attempt_.OnCommit(trainer, message.commit());
    case v1::TrainerMessage::kReopen:
      ZEROD_RETURN_IF_ERROR(expect(owes_commit, "Reopen"));
      return attempt_.OnReopen(trainer, message.reopen());
    case v1::TrainerMessage::kRestate:
      ZEROD_RETURN_IF_ERROR(CheckClientState(message.restate().client_state()));
      if (!trainer.may_restate || trainer.commit) return absl::OkStatus();
      ledger_.Restate(message.restate().client_state());
      if (message.restate().is_last()) readers_.StopAwaitingState();
      return absl::OkStatus();
    case v1::TrainerMessage::kLeave:
      ZEROD_RETURN_IF_ERROR(removals_.OnLeave(
          trainer, message.leave(), message.stamp().attempt() == state().stamp.attempt()));
      outbox_.ToTrainer(peer).mutable_left()->set_job_ended(IsAbandoned());
      outbox_.ended.emplace_back(peer, absl::OkStatus());
      return absl::OkStatus();
    default:
      return Invalid("the message is empty, unknown, or a second Attach");
  }
}

absl::Status Job::OnDaemon(PeerId peer, const v1::DaemonMessage& message) {
  // An answer with another attempt's stamp belongs to a request that was given up.
  const bool is_current = message.stamp().attempt() == state().stamp.attempt();
  const std::optional<size_t> shard = setup().ShardOn(peer);
  if (message.has_shard_lost()) {
    recovery_.OnShardLost(peer, message.shard_lost());
  } else if (message.has_shard_created() && is_current && reconfiguration_.Awaits(peer)) {
    reconfiguration_.OnShardCreated(peer, message.shard_created());
  } else if (!shard) {
    // Other messages may date from before the daemon's chunks moved away or were lost.
    if (!is_current || !message.has_measurement() || shards_.HasLost()) return absl::OkStatus();
    return Invalid("it has no shard of job '", name(), "'");
  } else if (message.has_snapshot()) {
    readers_.OnShard(*shard, message.snapshot());
  } else if (message.has_confirmed()) {
    shards_.Confirm(*shard, message.stamp());
  } else if (message.has_filled()) {
    // A suspended or switching job is about to get another placement, which restarts the fill.
    const bool counts = phase_ != JobPhase::kSuspended && !reconfiguration_.is_switching();
    if (counts && shards_.OnFilled(*shard, message.stamp())) mover_.MarkDue();
  } else if (shards_.Awaits(*shard) && is_current) {
    ZEROD_RETURN_IF_ERROR(OnAnswer(*shard, message));
  }
  Advance();
  return absl::OkStatus();
}

absl::Status Job::OnAnswer(size_t shard, const v1::DaemonMessage& message) {
  if (phase_ == JobPhase::kMeasuring && message.has_measurement()) {
    clock_.NoteUpdate(message.measurement().update_s());
    return attempt_.OnMeasurement(shard, message.measurement());
  }
  if (phase_ == JobPhase::kProbing && message.has_tensor_norms()) {
    ZEROD_RETURN_IF_ERROR(attempt_.OnTensorNorms(message.tensor_norms()));
  } else if (phase_ == JobPhase::kAllocating && message.has_shard_created()) {
    const absl::Status status =
        Annotate(FromProto(message.shard_created().error()), setup().DaemonName(shard));
    // A timeout means that a GPU hangs. Another try avoids it, so a trainer must not give up.
    if (!status.ok())
      End(absl::IsDeadlineExceeded(status) ? Unavailable(status.message()) : status);
  } else if (phase_ != JobPhase::kSuspended) {
    return Invalid("its answer came out of order");
  } else if (!message.has_parked()) {
    // The answer is for an earlier coordinator. If etcd lost writes, that one used this attempt.
    return absl::OkStatus();
  }
  shards_.NoteAnswer(shard);
  return absl::OkStatus();
}

absl::Status Job::OpenRead(PeerId peer, const v1::OpenRead& open) {
  if (open.has_save()) ZEROD_RETURN_IF_ERROR(state().damage);
  ZEROD_RETURN_IF_ERROR(readers_.Open(peer, open));
  Advance();
  return absl::OkStatus();
}

void Job::OnReader(PeerId peer, const v1::ReaderMessage& message) {
  readers_.OnReader(peer, message);
  Advance();
}

void Job::Lose(PeerId peer, const absl::Status& why) {
  readers_.Has(peer) ? readers_.Lose(peer, why) : removals_.Remove(*membership_.Find(peer), why);
  Advance();
}

void Job::Tick(absl::Duration elapsed) {
  readers_.Tick(elapsed);
  recovery_.Tick(elapsed);
  membership_.Tick(elapsed);
  if (phase_ == JobPhase::kGathering) membership_.TickReturns(elapsed);
  if (phase_ == JobPhase::kMeasuring) attempt_.RetryMeasure();
  mover_.Tick(elapsed);
  waits_.Tick(elapsed, [this](const absl::Status& error) { TimeOut(error); });
  Advance();
}

void Job::TimeOut(const absl::Status& error) {
  attempt_.MarkFailed(error);
  if (phase_ == JobPhase::kMoving) reconfiguration_.Abort(error);
  if (phase_ == JobPhase::kMeasuring || phase_ == JobPhase::kProbing) {
    // A member that awaits the norm accepts a void decision instead.
    return Conclude(attempt_.VoidVerdict());
  }
  waits_.RemoveLate(error);
  Enter(phase_);
}

void Job::RequestMove() {
  mover_.Request();
  Advance();
}

void Job::MoveIfUntrained() {
  if (phase_ != JobPhase::kComputing || setup().layout.trainable_elements() > 0 ||
      !state().unwritten.Empty() || recovery_.has_departures() || !membership_.CanAllResume() ||
      !BeginMove()) {
    return;
  }
  for (Trainer* member : membership_.members()) {
    member->is_displaced = true;
    membership_.Notify(*member).set_is_sent_away(true);
  }
  Enter(JobPhase::kMoving);
  Advance();
}

void Job::Suspend(Departure departure) {
  recovery_.AddDeparture(std::move(departure));
  Advance();
}

bool Job::OnHello(PeerId daemon, const v1::Hello& hello) {
  if (!recovery_.OnHello(daemon, hello)) return false;
  outbox_.copies.push_back({{daemon}, WholeRecord()});
  return true;
}

void Job::LoseDaemon(PeerId daemon, const std::string& loss, bool may_return) {
  // The shards must be parked first, so that this one is only absent and not lost.
  if (!ended() && recovery_.AwaitFileOf(daemon, loss)) Advance();
  if (ended()) return;
  recovery_.LoseDaemon(daemon, loss, may_return);
  Advance();
}

void Job::Advance() {
  if (std::optional<std::string> path = saves_.TakeRestorable()) {
    ledger_.NoteCheckpoint(*std::move(path), admissions_.cohort().periodic_save());
  }
  if (!membership_.ExpectsRestate()) readers_.StopAwaitingState();
  while (!ended() && Transition()) {
  }
  if (ended()) return;
  if (phase_ == JobPhase::kComputing) attempt_.ReleaseTurns();
  readers_.Advance(/*is_readable=*/state().HasAllValues() && !IsChanging(phase_) &&
                   phase_ != JobPhase::kSuspended && recovery_.stopping().empty() &&
                   !shards_.HasLost());
  clock_.NoteSaves(saves_.published(), context_.now());
  admissions_.NoteMembers();
  ledger_.Store(Inputs());
}

bool Job::Transition() {
  using enum JobPhase;
  if (IsAbandoned()) {
    End(absl::OkStatus());
    return true;
  }
  if (recovery_.TakeDueDeparture()) return true;
  admissions_.RefuseOutdated(state().stamp.step());
  if (IsDeciding(phase_) && membership_.members().empty()) {
    Conclude(Verdict());
    return true;
  }
  switch (phase_) {
    case kAllocating:
      if (!shards_.have_all_answered()) return false;
      Enter(kGathering);
      return true;
    case kGathering:
      return TransitionFromGathering();
    case kComputing:
      return TransitionFromComputing();
    case kWriting:
      if (membership_.AnyMemberIs(Trainer::State::kWriting)) return false;
      Enter(write_round_.Grant() ? kWriting : kComputing);
      return true;
    case kMeasuring:
      if (!shards_.have_all_answered()) return false;
      attempt_.AnnounceNorm() ? Enter(kCommitting) : Conclude(attempt_.VoidVerdict());
      return true;
    case kCommitting:
      if (!membership_.HaveAllAnswered()) return false;
      if (attempt_.IsAskedToReopen()) {
        attempt_.Reopen() ? Enter(kComputing) : Conclude(attempt_.VoidVerdict());
      } else {
        attempt_.Judge() ? Enter(kProbing) : Conclude(attempt_.verdict());
      }
      return true;
    case kProbing:
      if (!shards_.have_all_answered()) return false;
      Conclude(attempt_.verdict());
      return true;
    case kAmending:
    case kMoving:
      return TransitionFromReconfiguring();
    case kSuspended:
      if (!recovery_.EndSuspension()) return recovery_.GiveUpOnAbsent();
      recovery_.Regroup(attempt_.RosterCommand());
      Enter(kGathering);
      return true;
    case kEnded:
      break;
  }
  return false;
}

bool Job::TransitionFromGathering() {
  if (shards_.HasLost()) {
    recovery_.Regroup(attempt_.RosterCommand());
  } else if (!recovery_.stopping().empty() && state().has_weights) {
    recovery_.Park();
    Enter(JobPhase::kSuspended);
  } else if (BeginMove()) {
    Enter(JobPhase::kMoving);
  } else if (!recovery_.has_resigned() && membership_.HasQuorum() &&
             membership_.size() >= membership_.returning()) {
    OpenAttempt();
  } else {
    return false;
  }
  return true;
}

bool Job::TransitionFromComputing() {
  if (!recovery_.BlocksAdmission() && !attempt_.is_continued()) {
    if (const std::vector<Trainer*> admitted = admissions_.AdmitResuming(); !admitted.empty()) {
      attempt_.SendRoster();
      admissions_.Welcome(admitted);
      return true;
    }
  }
  // Even a void attempt ends only once all have sealed, so that the members stay in step.
  if (membership_.AnyMemberIs(Trainer::State::kComputing)) return false;
  if (!membership_.members().empty() && membership_.HasReservedPlace()) return false;
  if (membership_.AnyMemberIs(Trainer::State::kAmending)) {
    reconfiguration_.Begin(amendment_);
    reconfiguration_.Fail(amendment_.CheckAgreement());
    Enter(JobPhase::kAmending);
  } else if (membership_.AnyMemberIs(Trainer::State::kOffering)) {
    if (shards_.journal().is_busy()) return false;
    write_round_.Begin();
    Enter(JobPhase::kWriting);
  } else {
    attempt_.Measure() ? Enter(JobPhase::kMeasuring) : Conclude(attempt_.VoidVerdict());
  }
  return true;
}

bool Job::TransitionFromReconfiguring() {
  const bool is_move = phase_ == JobPhase::kMoving;
  if (!is_move && membership_.members().empty()) reconfiguration_.Fail(absl::CancelledError());
  const absl::StatusOr<Reconfiguration::Progress> progress = reconfiguration_.Advance();
  if (!progress.ok()) {
    LoseState(Annotate(progress.status(), absl::StrCat("job '", name(), "' lost a part as it ",
                                                       is_move ? "moved" : "changed its tensors")));
  } else if (*progress != Reconfiguration::Progress::kFinished) {
    return *progress == Reconfiguration::Progress::kAdvanced;
  } else if (!is_move) {
    Enter(JobPhase::kComputing);
  } else if (!membership_.members().empty()) {
    OpenAttempt();
  } else {
    attempt_.Next();
    attempt_.SendRoster();
    Enter(JobPhase::kGathering);
  }
  return true;
}

void Job::Enter(JobPhase phase) {
  using enum StepClock::Phase;
  // This lists the clock's phase for each JobPhase, in order.
  constexpr std::array kTimedAs{kStopped, kStopped, kCompute, kOther,   kMeasure, kCommit,
                                kCommit,  kOther,   kOther,   kStopped, kStopped};
  clock_.Enter(kTimedAs.at(static_cast<size_t>(phase)), context_.now());
  phase_ = phase;
  for (Trainer* member : membership_.members()) member->waited = absl::ZeroDuration();
}

bool Job::BeginMove() {
  if (!recovery_.stopping().empty()) return false;
  std::optional<Reconfiguration::Plan> plan = mover_.Plan();
  if (!plan) return false;
  reconfiguration_.Begin(mover_, *std::move(plan));
  return true;
}

void Job::OpenAttempt() {
  attempt_.Next();
  membership_.StopAwaitingReturns();
  const std::vector<Trainer*> stayed = membership_.members();
  const std::vector<Trainer*> admitted = admissions_.Admit();
  attempt_.SendRoster();
  for (Trainer* member : stayed) {
    member->Become(Trainer::State::kComputing);
    if (member->is_displaced) continue;
    *outbox_.ToTrainer(member->peer, state().stamp).mutable_admitted() =
        admissions_.AdmissionOf(*member);
  }
  admissions_.Welcome(admitted);
  Enter(JobPhase::kComputing);
}

void Job::Conclude(const Verdict& verdict) {
  const std::vector<Trainer*> members = membership_.members();
  const bool counts = verdict.outcome != v1::OUTCOME_VOID;
  clock_.Conclude(verdict.outcome, !members.empty(), context_.now());
  // Sums that are kept must stay where they are, and must be those of all the members.
  const bool may_change = verdict.kept.Empty();
  const bool moves = may_change && !members.empty() && !recovery_.has_departures() && BeginMove();
  const std::vector<Trainer*> admitted = admissions_.AdmitAtDecision(
      verdict.outcome, may_change && !moves && !recovery_.BlocksAdmission());
  v1::Decision decision = attempt_.Conclude(verdict, members.size());
  if (counts) {
    readers_.SaveIfDue(admissions_.cohort().periodic_save(), ledger_.TakeCheckpointLoss(),
                       verdict.commit.restates());
  }
  if (!members.empty()) decision.set_warning(saves_.TakeWarning());
  decision.set_moves(moves);
  for (Trainer* member : members) {
    if (member->written_since_seal.Empty()) continue;
    member->written_since_seal.Add(TensorSet(decision.changed()));
    *decision.mutable_changed() = member->written_since_seal.ToProto();
    // The members could not tell any more which of these the step has updated.
    decision.mutable_update_counts()->Assign(state().update_counts.begin(),
                                             state().update_counts.end());
  }
  for (Trainer* member : members) {
    const bool still_holds = member->holds_step && !may_change;
    member->BeginAttempt(moves ? Trainer::State::kMoving : Trainer::State::kComputing);
    member->holds_step = still_holds;
    member->may_restate =
        counts && member->member_id == verdict.state_owner && verdict.commit.restates();
    *decision.mutable_seat() = membership_.SeatOf(*member);
    *outbox_.ToTrainer(member->peer, state().stamp).mutable_decision() = decision;
  }
  admissions_.Welcome(admitted);
  Enter(moves                           ? JobPhase::kMoving
        : membership_.members().empty() ? JobPhase::kGathering
                                        : JobPhase::kComputing);
  for (Trainer* member : members) {
    if (counts && !member->team_loss.empty()) removals_.Exclude(*member);
  }
}

void Job::LoseState(const absl::Status& why) {
  if (!state().has_weights) return End(why);
  if (state().checkpoint.empty()) {
    return End(Fail(why.code(), why.message(), "; it has no checkpoint to go back to"));
  }
  ledger_.StoreRollbackRecord(Inputs());
  End(Unavailable(why.message(), "; it goes back to ", state().checkpoint));
}

void Job::End(const absl::Status& why) {
  if (ended()) return;
  outbox_.Note(why.ok() || absl::IsAborted(why) ? LogLevel::kInfo : LogLevel::kWarning, "job '",
               name(), "' ended at step ", state().progress.step(), why.ok() ? "" : ": ",
               why.message());
  const bool is_starting = !state().has_weights || phase_ == JobPhase::kGathering;
  for (const Trainer* trainer : membership_.All()) {
    if (is_starting && !trainer->returns) {
      context_.failed_launches.Remember({setup().owner(), name(), trainer->launch, why});
    }
    membership_.Dismiss(*trainer, why);
  }
  readers_.End(why);
  reconfiguration_.Undo();
  ledger_.Close();
  v1::DaemonCommand command;
  command.mutable_drop_shard();
  shards_.Tell(std::move(command));
  phase_ = JobPhase::kEnded;
}

bool Job::IsAbandoned() const {
  const bool is_over = !state().has_weights || (setup().ephemeral && membership_.returning() == 0);
  return membership_.empty() && !membership_.HasReservedPlace() && is_over && !readers_.saving();
}

bool Job::IsParked(bool all) const {
  return ended() || (phase_ == JobPhase::kSuspended && (!all || shards_.have_all_answered()));
}

bool Job::IsMoving() const {
  return phase_ == JobPhase::kMoving || mover_.is_due() || shards_.is_filling();
}

bool Job::IsNeeded() const {
  const auto is_alive = [&](const Trainer* trainer) {
    return trainer->silent < setup().leases.lease;
  };
  return readers_.saving() || std::ranges::any_of(membership_.All(), is_alive);
}

RecordInputs Job::Inputs() const {
  const bool is_suspended = phase_ == JobPhase::kSuspended;
  return {.setup = setup(),
          .journal = shards_.journal(),
          .cohort = admissions_.cohort(),
          .forced_transport = admissions_.last_forced_transport(),
          .setup_generation = shards_.generation(),
          .trainers = std::max<size_t>(membership_.returning(), membership_.members().size()),
          .last_member_id = membership_.last_member_id(),
          .publications = readers_.publications(),
          .is_suspended = is_suspended,
          .is_live = !is_suspended || recovery_.was_live()};
}

v1::StoredJob Job::WholeRecord() const {
  return EncodeRecord(state(), Inputs(), RecordExtent::kWhole);
}

std::optional<v1::ShardSize> Job::ClaimOn(PeerId daemon) const {
  std::optional<v1::ShardSize> claim;
  for (const JobSetup* each : {&setup(), reconfiguration_.next()}) {
    if (each == nullptr || ended()) continue;
    const auto shard = std::ranges::find(each->shards, daemon, &JobSetup::Shard::daemon);
    if (shard == each->shards.end()) continue;
    if (!claim) claim.emplace();
    claim->set_memory_bytes(std::max(claim->memory_bytes(), shard->size.memory_bytes()));
    for (int gpu = 0; gpu < shard->size.gpu_bytes_size(); ++gpu) {
      if (gpu == claim->gpu_bytes_size()) claim->add_gpu_bytes(0);
      claim->set_gpu_bytes(gpu, std::max(claim->gpu_bytes(gpu), shard->size.gpu_bytes(gpu)));
    }
  }
  const size_t lanes = membership_.size() + membership_.Missing() + setup().peers();
  if (claim) claim->set_memory_bytes(claim->memory_bytes() + StagingBytes(lanes));
  return claim;
}

v1::JobStatus Job::Describe() const {
  // This lists the name of each JobPhase, in order.
  constexpr std::array kPhases{"allocating", "gathering",  "computing", "writing",
                               "measuring",  "committing", "probing",   "amending",
                               "moving",     "suspended",  "ended"};
  v1::JobStatus status;
  status.set_name(name());
  status.set_id(id());
  status.set_owner(setup().owner());
  status.set_ephemeral(setup().ephemeral);
  const bool is_idle = membership_.empty() && phase_ < JobPhase::kMoving;
  status.set_phase(is_idle ? "idle" : kPhases.at(static_cast<size_t>(phase_)));
  status.set_step(state().progress.step());
  status.set_skipped_steps(state().progress.skipped_steps());
  status.set_term(state().stamp.term());
  status.set_attempt(state().stamp.attempt());
  status.set_parameters(setup().layout.trainable_elements());
  status.set_rule(setup().layout.schema().Name());
  status.set_checksum_mismatches(attempt_.checksum_mismatches());
  shards_.Describe(status);
  clock_.Describe(status, context_.now());
  readers_.Describe(status);
  saves_.Describe(status);
  if (status.last_checkpoint().empty()) status.set_last_checkpoint(state().checkpoint);
  waits_.Describe(status);
  return status;
}

}  // namespace zerod::server
