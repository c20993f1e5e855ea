#include "server/coordinator/job.h"

#include <algorithm>

#include "common/footprint.h"
#include "common/messages.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/agreement.h"

namespace zerod::server {

Job::Job(JobSetup setup, Context context)
    : setup_(std::move(setup)),
      context_(std::move(context)),
      outbox_(context_.outbox),
      readers_(setup_, record_, context_.new_id, outbox_) {
  record_.description = std::exchange(*setup_.spec.mutable_description(), {});
}

Job::Job(JobSetup setup, Context context, const v1::StoredJob* lost)
    : Job(std::move(setup), std::move(context)) {
  record_.stamp.set_job_id(setup_.id);
  record_.stamp.set_term(1);
  record_.update_counts.resize(setup_.layout.tensors().size());
  if (lost != nullptr) {
    TakeUp(*lost);
  } else {
    record_.lineage.set_run(context_.new_id());
  }
  CreateShards(setup_, nullptr);
}

std::shared_ptr<v1::DaemonCommand> Job::CreateCommand(const JobSetup& setup) const {
  auto command = std::make_shared<v1::DaemonCommand>();
  *command->mutable_stamp() = record_.stamp;
  v1::CreateShard& create = *command->mutable_create_shard();
  *create.mutable_spec() = setup.spec;
  *create.mutable_placement() = setup.placement;
  create.set_job(setup.name);
  create.set_lease_s(absl::ToDoubleSeconds(setup.leases.lease));
  create.set_tier(setup.tier);
  create.set_is_journaled(setup.is_journaled);
  create.set_ephemeral(setup.ephemeral);
  return command;
}

void Job::CreateShard(const JobSetup& setup, uint32_t shard,
                      std::shared_ptr<const v1::DaemonCommand> create) {
  Command command{.shared = std::move(create)};
  command.own.mutable_create_shard()->set_daemon(shard);
  outbox_.to_daemons.emplace_back(setup.shards[shard].daemon, std::move(command));
}

void Job::CreateShards(const JobSetup& setup, const v1::Amend* amend) {
  const auto create = CreateCommand(setup);
  if (amend != nullptr) *create->mutable_create_shard()->mutable_sources() = amend->sources();
  for (uint32_t index = 0; index < setup.shards.size(); ++index) {
    awaited_shards_.insert(index);
    CreateShard(setup, index, create);
  }
}

std::optional<size_t> Job::ShardOn(PeerId daemon) const {
  const auto found = std::ranges::find(setup_.shards, daemon, &JobSetup::Shard::daemon);
  if (found == setup_.shards.end()) return std::nullopt;
  return found - setup_.shards.begin();
}

absl::Status Job::Attach(PeerId peer, const v1::Attach& attach) {
  if (attach.ephemeral() != setup_.ephemeral) {
    return Refused("job '", name(), "' exists and is ", setup_.ephemeral ? "" : "not ",
                   "ephemeral");
  }
  if (attach.has_resumes() && (attach.resumes().job_id() != id() || attach.cohort().empty())) {
    return Refused("job '", name(), "' is not the one that this trainer would resume");
  }
  // Otherwise a trainer that returns would undo what later ones have set.
  const bool brings_save =
      attach.has_periodic_save() && !(attach.has_stepped() && cohort_.periodic_save());
  absl::Status refusal;
  if (const auto difference = SpecDifference(setup_.spec, attach.spec())) {
    refusal =
        Refused("the model or optimizer of rank ", attach.rank(), " (pid ", attach.pid(), " on ",
                attach.host(), ") differs from that of job '", name(), "': ", *difference);
  } else if (brings_save) {
    refusal = readers_.CheckPeriodic(attach.periodic_save());
  }
  if (refusal.ok()) refusal = CheckCohort(attach);
  if (!refusal.ok()) {
    // Trainers that were started by hand count as one launch only until training begins.
    if (membership_.members().empty() && attach.cohort().empty() &&
        !(attach.launch().empty() && IsUnderWay())) {
      FailLaunch(attach.launch(), refusal);
    }
    Advance();
    return refusal;
  }
  ZEROD_RETURN_IF_ERROR(membership_.Arrive(peer, attach));
  for (const std::string& feature : attach.needs()) {
    if (std::ranges::count(setup_.needs, feature) == 0) setup_.needs.push_back(feature);
  }
  // One that joins others may yet find that it does not fit, and must then have changed nothing.
  Trainer& trainer = *membership_.Find(peer);
  if (brings_save && IsUnderWay()) {
    trainer.periodic_save = attach.periodic_save();
  } else if (brings_save) {
    cohort_.SetPeriodicSave(attach.periodic_save());
  }
  if (!IsUnderWay()) SetDescription(attach.spec().description());
  if (!membership_.HasIncumbents()) trainer.must_follow = cohort_.MustFollow(attach);
  // What an earlier launch left free on its GPUs says nothing about this one.
  if (!membership_.HasIncumbents() && has_weights_) {
    trainer.gpu_allowance.set_bytes(attach.gpu_limits().allowance_bytes());
  }
  absl::Duration timeout = absl::InfiniteDuration();
  for (const Trainer* each : membership_.All()) timeout = std::min(timeout, each->timeout);
  readers_.SetStepTimeout(timeout);
  Advance();
  return absl::OkStatus();
}

void Job::ExpireLapsed() {
  while (!setup_.ephemeral) {
    const std::vector<Trainer*> all = membership_.All();
    const auto lapsed = std::find_if(all.begin(), all.end(), [&](const Trainer* trainer) {
      return trainer->silent >= setup_.leases.lease;
    });
    if (lapsed == all.end()) return;
    Lose((*lapsed)->peer, absl::AbortedError("its lease lapsed, and another trainer came"));
  }
}

void Job::OnTrainer(PeerId peer, const v1::TrainerMessage& message) {
  Trainer& trainer = *membership_.Find(peer);
  trainer.silent = absl::ZeroDuration();
  if (const absl::Status status = Handle(trainer, message); !status.ok()) Remove(trainer, status);
  Advance();
}

absl::Status Job::Handle(Trainer& trainer, const v1::TrainerMessage& message) {
  const auto expect = [&](bool in_turn, const char* what) {
    if (!in_turn) return Refused(what, " came out of turn");
    if (!trainer.team_loss.empty() && trainer.state == State::kComputing &&
        !(message.has_seal() && membership_.HasOnlyTeamOf(trainer))) {
      return Unavailable("a trainer of its team has left");
    }
    if (SameStamp(message.stamp(), record_.stamp)) return absl::OkStatus();
    return Fail(absl::StatusCode::kAborted, what, " came with a stale stamp");
  };
  if (trainer.is_displaced && !message.has_heartbeat() && !message.has_leave()) {
    return Unavailable("the coordinator has moved job '", name(), "'");
  }
  const bool has_values = has_weights_ && added_.Empty();
  switch (message.body_case()) {
    case v1::TrainerMessage::kHeartbeat: {
      trainer.awaits_turn = trainer.deterministic && message.heartbeat().awaits_turn();
      v1::HeartbeatReply& reply = HeartbeatReplyTo(trainer);
      if (IsWaiting(trainer)) reply.set_waiting_for(WaitingForPhrase());
      return absl::OkStatus();
    }
    case v1::TrainerMessage::kHold:
      if (trainer.state != State::kComputing) return Refused("Hold came out of turn");
      trainer.holds_step = true;
      To(trainer).mutable_held()->set_trainers(membership_.members().size());
      return absl::OkStatus();
    case v1::TrainerMessage::kConnected: {
      const auto& transports = message.connected().transports();
      if (transports.size() != setup_.placement.daemons_size()) {
        return Invalid("Connected needs one transport for each daemon");
      }
      for (const std::string& name : transports) {
        ZEROD_RETURN_IF_ERROR(CheckName("a transport", name));
      }
      trainer.transports.assign(transports.begin(), transports.end());
      last_forced_ = trainer.forced_transport;
      return absl::OkStatus();
    }
    case v1::TrainerMessage::kBeginWrite:
      ZEROD_RETURN_IF_ERROR(expect(trainer.state == State::kComputing, "BeginWrite"));
      return OnBeginWrite(trainer, message.begin_write());
    case v1::TrainerMessage::kEndWrite:
      ZEROD_RETURN_IF_ERROR(expect(trainer.state == State::kWriting, "EndWrite"));
      return OnEndWrite(trainer, message.end_write());
    case v1::TrainerMessage::kSeal:
      ZEROD_RETURN_IF_ERROR(expect(trainer.state == State::kComputing && has_values, "Seal"));
      trainer.gpu_allowance = message.gpu_allowance();
      return OnSeal(trainer, message.seal());
    case v1::TrainerMessage::kAmend:
      ZEROD_RETURN_IF_ERROR(expect(trainer.state == State::kComputing && has_values, "Amend"));
      trainer.gpu_allowance = message.gpu_allowance();
      return OnAmend(trainer, message.amend());
    case v1::TrainerMessage::kCommit:
      ZEROD_RETURN_IF_ERROR(
          expect(phase_ == Phase::kCommitting && trainer.state == State::kSealed && !trainer.commit,
                 "Commit"));
      ZEROD_RETURN_IF_ERROR(CheckCommit(setup_.layout, message.commit()));
      trainer.commit = message.commit();
      return absl::OkStatus();
    case v1::TrainerMessage::kLeave:
      return OnLeave(trainer, message.leave(),
                     message.stamp().attempt() == record_.stamp.attempt());
    default:
      return Invalid("the message is empty, unknown, or a second Attach");
  }
}

absl::Status Job::OnSeal(Trainer& trainer, const v1::Seal& seal) {
  ZEROD_RETURN_IF_ERROR(CheckSealedWeight(seal.weight()));
  if (seal.has_commit()) {
    ZEROD_RETURN_IF_ERROR(CheckCommit(setup_.layout, seal.commit()));
    trainer.commit = seal.commit();
  }
  if (!seal.abandon().empty()) {
    ZEROD_RETURN_IF_ERROR(CheckName("the reason to abandon", seal.abandon()));
    Doom(absl::StrCat(trainer.Name(), " abandoned it: ", seal.abandon()));
  }
  if (seal.has_share()) {
    ZEROD_RETURN_IF_ERROR(CheckShare(seal.share()));
    trainer.share = seal.share();
  } else if (membership_.IsOrdered()) {
    Doom(trainer.Name() + " has no share of a step that is deterministic");
  }
  trainer.weight = seal.weight();
  const double waited_s = seal.waited_s() > 0 ? std::min(seal.waited_s(), 1e6) : 0;
  trainer.ready = clock_.NoteSeal(context_.now()) - absl::Seconds(waited_s);
  trainer.Become(State::kSealed);
  if (!trainer.team_loss.empty()) Sideline(trainer, absl::StatusCode::kUnavailable);
  return absl::OkStatus();
}

absl::Status Job::OnLeave(Trainer& trainer, const v1::Leave& leave, bool in_open_attempt) {
  const PeerId peer = trainer.peer;
  if (trainer.state == State::kJoining)
    return absl::CancelledError("it left before it was admitted");
  ZEROD_RETURN_IF_ERROR(CheckClientState(leave.client_state()));
  if (in_open_attempt && leave.pushed()) Doom(trainer.Name() + " left in the middle of it");
  if (membership_.IsOrdered()) Doom(trainer.Name() + " left, and its turns with it");
  BreakTeam(trainer, trainer.Name() + " left");
  for (Trainer* teammate : membership_.Teammates(trainer)) {
    if (teammate->state != State::kSealed) continue;
    // Its pushes hold gradients of the one that leaves, which may hold a share of its own.
    Doom(trainer.Name() + " left its team");
    if (membership_.HasOnlyTeamOf(trainer)) Sideline(*teammate, absl::StatusCode::kUnavailable);
  }
  if (in_open_attempt && trainer.state == State::kComputing && !leave.client_state().empty()) {
    record_.progress.set_client_state(leave.client_state());
    record_.progress.clear_last_outcome();
  }
  outbox_.Note(LogLevel::kInfo, "job '", name(), "': ", trainer.Name(), " left");
  membership_.Erase(peer);
  v1::CoordinatorMessage reply;
  reply.mutable_left()->set_job_ended(IsSpent());
  outbox_.to_trainers.emplace_back(peer, std::move(reply));
  outbox_.ended.emplace_back(peer, absl::OkStatus());
  return absl::OkStatus();
}

absl::Status Job::OnDaemon(PeerId peer, const v1::DaemonMessage& message) {
  const bool is_current = message.stamp().attempt() == record_.stamp.attempt();
  if (move_ && message.has_shard_created() && is_current && move_->awaited.erase(peer) > 0) {
    const absl::Status status = FromProto(message.shard_created().error());
    if (absl::IsResourceExhausted(status) && !ShardOn(peer)) move_->full.insert(peer);
    move_->failure.Update(status);
    Advance();
    return absl::OkStatus();
  }
  if (!ShardOn(peer)) {
    if (message.has_shard_lost() &&
        LoseTaker(peer, absl::DataLossError(message.shard_lost().message()))) {
      shunned_.insert(peer);
      Advance();
    }
    // Anything else may be from before its chunks moved away, or were lost.
    if (!is_current || !message.has_measurement() || HasLostShard()) return absl::OkStatus();
    return Invalid("it has no shard of job '", name(), "'");
  }
  const size_t shard = *ShardOn(peer);
  if (message.has_shard_lost()) {
    shunned_.insert(peer);
    LoseShard(shard,
              Fail(absl::StatusCode::kDataLoss, setup_.DaemonName(shard), " lost its part of job '",
                   name(), "': ", message.shard_lost().message()));
  } else if (message.has_snapshot()) {
    readers_.OnShard(shard, message.snapshot());
  } else if (message.has_confirmed()) {
    journal_.Confirm(setup_.DaemonId(shard), message.stamp());
  } else if (message.has_filled()) {
    OnFilled(shard, message.stamp());
  } else if (awaited_shards_.contains(shard) && is_current) {  // else the question was given up
    ZEROD_RETURN_IF_ERROR(OnAnswer(shard, message));
  }
  Advance();
  return absl::OkStatus();
}

absl::Status Job::OnAnswer(size_t shard, const v1::DaemonMessage& message) {
  const std::string daemon = setup_.DaemonName(shard);
  if ((phase_ == Phase::kAllocating || phase_ == Phase::kAmending) && message.has_shard_created()) {
    const absl::Status status = Annotate(FromProto(message.shard_created().error()), daemon);
    if (phase_ == Phase::kAmending && amendment_->stage == Amendment::Stage::kPreparing) {
      amendment_->refusal.Update(status);
    } else if (phase_ == Phase::kAllocating && absl::IsDeadlineExceeded(status)) {
      // A GPU hangs. Another try avoids it, so a trainer that is going back must not give up.
      LoseState(Unavailable(status.message()));
    } else if (!status.ok()) {
      LoseState(status);
    }
  } else if (phase_ == Phase::kMeasuring && message.has_measurement()) {
    const v1::Measurement& measurement = message.measurement();
    if (measurement.has_unforwarded()) {
      unforwarded_[shard] = {Printable(measurement.unforwarded().message())};
      return absl::OkStatus();
    }
    unforwarded_.erase(shard);
    ZEROD_RETURN_IF_ERROR(tally_.Add(setup_.layout, measurement));
    clock_.NoteUpdate(measurement.update_s());
    if (const absl::Status same = scrubber_.Add(setup_, shard, measurement); !same.ok()) {
      outbox_.Note(LogLevel::kError, "job '", name(), "': ", same.message());
      record_.damage = same;
      Doom(std::string(same.message()), same);
    }
  } else if (phase_ == Phase::kProbing && message.has_tensor_norms()) {
    ZEROD_RETURN_IF_ERROR(tally_.Add(setup_.layout, message.tensor_norms()));
  } else if (phase_ != Phase::kSuspended) {
    return Invalid("its answer came out of turn");
  } else if (!message.has_parked()) {
    // It answers an earlier coordinator, which may have used this attempt if etcd has lost writes.
    return absl::OkStatus();
  }
  awaited_shards_.erase(shard);
  return absl::OkStatus();
}

absl::Status Job::OpenRead(PeerId peer, const v1::OpenRead& open) {
  if (open.has_save()) ZEROD_RETURN_IF_ERROR(record_.damage);
  ZEROD_RETURN_IF_ERROR(readers_.Open(peer, open));
  Advance();
  return absl::OkStatus();
}

void Job::OnReader(PeerId peer, const v1::ReaderMessage& message) {
  readers_.OnReader(peer, message);
  Advance();
}

void Job::Lose(PeerId peer, const absl::Status& why) {
  readers_.Has(peer) ? readers_.Lose(peer, why) : Remove(*membership_.Find(peer), why);
  Advance();
}

void Job::Remove(Trainer& trainer, const absl::Status& why) {
  if (trainer.is_displaced) {  // It is about to resume, so its team and the attempt stay whole.
    outbox_.ended.emplace_back(trainer.peer, why);
    membership_.Vacate(trainer.peer, setup_.leases.lease);
    if (membership_.empty()) AwaitReturns(1);
    return;
  }
  const std::string loss = absl::StrCat(trainer.Name(), " was lost: ", why.message());
  const std::string launch = trainer.returns ? "" : trainer.launch;
  const bool member = trainer.state != State::kJoining;
  const bool lacks_lanes = member && trainer.returns && trainer.transports.empty();
  const auto code = absl::IsDeadlineExceeded(why) ? why.code() : absl::StatusCode::kUnavailable;
  if (member) {
    Doom(loss);
    BreakTeam(trainer, loss);
  }
  for (Trainer* teammate : membership_.Teammates(trainer)) {
    if (member && has_weights_) {
      Sideline(*teammate, code);
    } else {
      outbox_.ended.emplace_back(teammate->peer, Fail(code, "its teammate ", loss));
      membership_.Erase(teammate->peer);
    }
  }
  outbox_.Note(LogLevel::kWarning, "job '", name(), "': ", loss);
  outbox_.ended.emplace_back(trainer.peer, why);
  membership_.Erase(trainer.peer);
  // It will try again, so a job without a name must not end with it.
  if (lacks_lanes && membership_.empty()) AwaitReturns(1);
  if (!member && membership_.members().empty() && !launch.empty()) {
    FailLaunch(launch, absl::IsDeadlineExceeded(why)
                           ? why
                           : Fail(absl::StatusCode::kAborted, "before training began, ", loss));
  }
}

void Job::BreakTeam(const Trainer& member, const std::string& loss) {
  for (Trainer* teammate : membership_.Teammates(member)) {
    if (!teammate->team_loss.empty()) continue;
    teammate->team_loss = loss;
    HeartbeatReplyTo(*teammate);
  }
}

void Job::Sideline(Trainer& member, absl::StatusCode code) {
  // Every push is in, so it is to hear the decision first.
  const bool is_deciding =
      phase_ == Phase::kMeasuring || phase_ == Phase::kCommitting || phase_ == Phase::kProbing;
  if (is_deciding) return;
  if (!membership_.HasOnlyTeamOf(member)) {
    // It may have just been given a seat, and the others would wait for its turns.
    if (membership_.IsOrdered()) Doom(member.team_loss);
    outbox_.ended.emplace_back(member.peer, Fail(code, "its teammate ", member.team_loss));
    return membership_.Erase(member.peer);
  }
  if (member.state != State::kSealed) return;
  Doom(member.team_loss);
  member.BeginAttempt(State::kComputing);
  v1::Decision& decision = *To(member).mutable_decision();
  decision.set_outcome(v1::OUTCOME_VOID);
  decision.set_step(record_.progress.step());
  decision.set_trainers(member.team_size);
  decision.set_reason(member.team_loss);
  if (!doom_->error.ok()) *decision.mutable_error() = ToProto(doom_->error);
  *decision.mutable_seat() = membership_.SeatOf(member);
}

void Job::FailLaunch(const std::string& launch, const absl::Status& why) {
  context_.failed_launches.Remember({owner().name(), name(), launch, why});
  for (const Trainer* joiner : std::vector(membership_.joiners())) {
    if (joiner->launch != launch || joiner->returns) continue;
    outbox_.ended.emplace_back(joiner->peer, why);
    membership_.Erase(joiner->peer);
  }
}

void Job::End(const absl::Status& why) {
  if (ended()) return;
  outbox_.Note(why.ok() || absl::IsAborted(why) ? LogLevel::kInfo : LogLevel::kWarning, "job '",
               name(), "' ended at step ", record_.progress.step(), why.ok() ? "" : ": ",
               why.message());
  const bool starting = !has_weights_ || phase_ == Phase::kGathering;
  for (const Trainer* trainer : membership_.All()) {
    if (starting && !trainer->returns) {
      context_.failed_launches.Remember({owner().name(), name(), trainer->launch, why});
    }
    outbox_.ended.emplace_back(trainer->peer, why);
    membership_.Erase(trainer->peer);
  }
  readers_.End(why);
  if (move_ && move_->stage == Move::Stage::kFetching) UndoMove();
  if (!stored_.empty() && !remains_) outbox_.records.emplace_back(name(), std::nullopt);
  v1::DaemonCommand command;
  command.mutable_drop_shard();
  ToShards(std::move(command));
  phase_ = Phase::kEnded;
}

bool Job::IsSpent() const {
  const bool is_over = !has_weights_ || (setup_.ephemeral && returning_ == 0);
  return membership_.empty() && !membership_.HasVacancy() && is_over && !readers_.saving();
}

uint64_t Job::BytesOn(PeerId daemon) const {
  uint64_t bytes = 0;
  for (const JobSetup* setup : {&setup_, move_ ? &move_->plan.next : &setup_}) {
    for (const JobSetup::Shard& shard : setup->shards) {
      if (shard.daemon == daemon) bytes = std::max(bytes, shard.size.memory_bytes());
    }
  }
  if (bytes == 0 || ended()) return 0;
  return bytes + StagingBytes(trainers() + membership_.Missing() + setup_.peers());
}

void Job::AddGpuBytesOn(PeerId daemon, std::vector<uint64_t>& bytes) const {
  if (ended()) return;
  std::vector<uint64_t> most(bytes.size());
  for (const JobSetup* setup : {&setup_, move_ ? &move_->plan.next : &setup_}) {
    for (const JobSetup::Shard& shard : setup->shards) {
      if (shard.daemon != daemon) continue;
      for (int gpu = 0; gpu < shard.size.gpu_bytes_size(); ++gpu) {
        most[gpu] = std::max(most[gpu], shard.size.gpu_bytes(gpu));
      }
    }
  }
  std::ranges::transform(bytes, most, bytes.begin(), std::plus());
}

v1::CoordinatorMessage& Job::To(const Trainer& trainer) {
  v1::CoordinatorMessage& message =
      outbox_.to_trainers.emplace_back(trainer.peer, v1::CoordinatorMessage()).second;
  *message.mutable_stamp() = record_.stamp;
  return message;
}

v1::HeartbeatReply& Job::HeartbeatReplyTo(const Trainer& trainer) {
  v1::CoordinatorMessage& message = To(trainer);
  message.clear_stamp();
  v1::HeartbeatReply& reply = *message.mutable_heartbeat_reply();
  reply.set_lease_s(absl::ToDoubleSeconds(setup_.leases.lease));
  reply.set_team_loss(trainer.team_loss);
  return reply;
}

void Job::ToShards(v1::DaemonCommand command) {
  *command.mutable_stamp() = record_.stamp;
  command.set_is_unchanged(IsUnchangedOnRecord());
  const Command alike{.shared = std::make_shared<v1::DaemonCommand>(std::move(command))};
  for (const JobSetup::Shard& shard : setup_.shards) {
    if (shard.daemon != 0) outbox_.to_daemons.emplace_back(shard.daemon, alike);
  }
}

void Job::AskShards(v1::DaemonCommand command) {
  for (size_t shard = 0; shard < setup_.shards.size(); ++shard) {
    if (!setup_.shards[shard].is_lost) awaited_shards_.insert(shard);
  }
  ToShards(std::move(command));
}

v1::DaemonCommand& Job::ToDaemon(PeerId daemon) {
  v1::DaemonCommand& command = outbox_.To(daemon);
  *command.mutable_stamp() = record_.stamp;
  return command;
}

void Job::RaiseStamp() {
  record_.stamp.set_term(record_.stamp.term() + 1);
  record_.stamp.set_attempt(record_.stamp.attempt() + 1);
}

}  // namespace zerod::server
