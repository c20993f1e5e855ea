#include "client/membership.h"

#include <algorithm>
#include <array>

#include "absl/time/clock.h"
#include "client/convert.h"
#include "client/loader.h"
#include "common/access.h"
#include "common/messages.h"
#include "common/rpc/locate.h"

namespace zerod::client {
namespace {

constexpr absl::Duration kPause = absl::Milliseconds(250);
constexpr absl::Duration kReminder = absl::Seconds(30);
// Each try that is admitted and then fails costs the other trainers a step. So they are few, and
// spread over two minutes, within which a new daemon's name should come to resolve.
constexpr int kMostAdmissions = 18;
constexpr absl::Duration kLongestPause = absl::Seconds(8);

bool IsTransient(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsAborted(status) || absl::IsNotFound(status);
}

Seat ToSeat(const v1::Seat& seat) { return {seat.index(), std::max(seat.count(), 1U)}; }

}  // namespace

Membership::Membership(TrainerOptions options, Step& step)
    : options_(std::move(options)), step_(step) {
  BeginSession();
}

void Membership::BeginSession() {
  session_ = std::make_unique<Session>(options_, notices_, context_);
  is_move_due_ = false;
  writer_.emplace(*session_, step_, admission_.update_counts);
}

absl::Status Membership::Attach(const JobSpec& spec) {
  v1::TrainerMessage message;
  ZEROD_ASSIGN_OR_RETURN(*message.mutable_attach(), MakeAttach(options_, spec));
  message.mutable_attach()->set_takes_more_slots(true);
  ZEROD_RETURN_IF_ERROR(CheckAttach(message.attach()));
  ZEROD_RETURN_IF_ERROR(context_.job->SetSpec(message.attach().spec()));
  const auto check = [this] { return CheckInterrupt(options_.interrupted); };
  ZEROD_ASSIGN_OR_RETURN(
      context_.coordinator,
      rpc::LocateCoordinator(options_.address, kConnectPatience, check, options_.credentials));
  return Enter(message);
}

absl::Status Membership::Enter(const v1::TrainerMessage& attach) {
  for (const absl::Time give_up = absl::Now() + session_->step_timeout();;) {
    BeginSession();
    const absl::StatusOr<v1::CoordinatorMessage> answer = session_->Attach(attach);
    if (answer.ok()) {
      if (!answer->has_admitted()) return session_->OutOfOrder();
      if (attach.attach().takes_more_slots()) ZEROD_RETURN_IF_ERROR(TakeRules(answer->admitted()));
      return Admit(answer->admitted());
    }
    if (!absl::IsAlreadyExists(answer.status()) || absl::Now() >= give_up) return answer.status();
    absl::SleepFor(absl::Seconds(kHeartbeatPeriodS));
    ZEROD_RETURN_IF_ERROR(CheckInterrupt(options_.interrupted));
  }
}

absl::Status Membership::TakeRules(const v1::Admitted& admitted) {
  if (!admitted.has_rule() && admitted.group_rules().empty()) return absl::OkStatus();
  v1::JobSpec spec = context_.job->spec;
  spec.clear_rule();
  if (admitted.has_rule()) *spec.mutable_rule() = admitted.rule();
  *spec.mutable_group_rules() = admitted.group_rules();
  return context_.job->SetSpec(spec);
}

absl::Status Membership::Admit(const v1::Admitted& admitted) {
  if (admitted.shards_size() != admitted.placement().daemons_size()) return session_->OutOfOrder();
  admitted_ = admitted;
  admission_ = FromProto(admitted);
  admission_.job_id = context_.stamp.job_id();
  admission_.slots = context_.job->layout.schema().SlotNames();
  if (admission_.must_follow) options_.group_settings.clear();
  if (const v1::LastStep& last = admitted.last_step();
      context_.last_seal.job_id() == admission_.job_id &&
      context_.last_seal.attempt() == last.attempt()) {
    admission_.own_step = {last.grad_norm(), last.trainers()};
    has_stepped_ = true;
  }
  seat_ = ToSeat(admitted.seat());
  step_.set_has_weights(!admission_.needs_weights);
  ZEROD_RETURN_IF_ERROR(session_->OpenLanes(admitted));

  v1::TrainerMessage message;
  for (int i = 0; i < admitted.shards_size(); ++i) {
    const Route& route = session_->route(i);
    Admission::Shard& shard = admission_.shards.emplace_back(
        FromProto(context_.job->placement.daemons(i), admitted.shards(i)));
    shard.transport = route.transport();
    shard.uses_ipc = route.uses_ipc();
    constexpr std::array kNames{"", "shm", "grpc", "nccl"};
    message.mutable_connected()->add_transports(
        shard.uses_ipc ? "shm+ipc" : kNames.at(static_cast<size_t>(shard.transport)));
  }
  session_->Send(std::move(message));
  return absl::OkStatus();
}

absl::Status Membership::Restore() {
  const std::string& path = admitted_.restore_from();
  if (path.empty()) return absl::OkStatus();
  const size_t slash = path.rfind('/');
  // A record that release 0.1.0 wrote names no run.
  const v1::Lineage* lineage = admitted_.lineage().run().empty() ? nullptr : &admitted_.lineage();
  const LoadOptions options{.directory = path.substr(0, slash + 1), .tag = path.substr(slash + 1)};
  ZEROD_ASSIGN_OR_RETURN(const Loaded loaded, writer_->Load(options, lineage));
  if (IsStorageFailure(loaded.error)) {
    return Unavailable("job '", options_.job, "' cannot go back to ", path,
                       " for now: ", loaded.error.message());
  }
  if (loaded.path.empty()) {
    return Fail(absl::StatusCode::kDataLoss, "job '", options_.job,
                "' has lost its state, and cannot go back to ", path, " (", loaded.error.message(),
                "); zeroctl delete gives the job up");
  }
  admission_.progress = loaded.progress;
  admission_.restored_from = loaded.path;
  return absl::OkStatus();
}

absl::Status Membership::Hold() {
  v1::TrainerMessage message;
  message.mutable_hold();
  session_->Send(std::move(message));
  ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, session_->Await(/*wants_held=*/true));
  if (!answer.has_held()) return session_->OutOfOrder();
  seat_.count = std::max(answer.held().trainers(), 1U);
  return absl::OkStatus();
}

absl::Status Membership::NoteDecision(const v1::CoordinatorMessage& answer) {
  if (!answer.has_decision()) return session_->OutOfOrder();
  has_stepped_ |= answer.decision().outcome() != v1::OUTCOME_VOID;
  seat_ = ToSeat(answer.decision().seat());
  Decision decision = FromProto(answer.decision());
  for (const uint32_t tensor : decision.changed) {
    if (tensor >= admission_.update_counts.size()) return session_->OutOfOrder();
    if (decision.outcome != Outcome::kVoid) ++admission_.update_counts[tensor];
  }
  const auto& counts = answer.decision().update_counts();
  if (!counts.empty()) admission_.update_counts.assign(counts.begin(), counts.end());
  is_move_due_ = decision.moved;
  step_.NoteDecision(std::move(decision));
  return absl::OkStatus();
}

absl::Status Membership::FollowMove() {
  if (!is_move_due_) return absl::OkStatus();
  ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, session_->Await());
  is_move_due_ = false;
  if (!answer.has_admitted()) return session_->OutOfOrder();
  absl::Status status = session_->CloseLanes(session_->step_timeout());
  if (status.ok()) status = Admit(answer.admitted());
  return OnNewLanes(status);
}

absl::Status Membership::Amend(const v1::TrainerMessage& message) {
  const v1::JobSpec& spec = message.amend().spec();
  ZEROD_RETURN_IF_ERROR(CheckAmend(context_.job->spec, message.amend()).status());
  ZEROD_RETURN_IF_ERROR(session_->Quiesce());
  session_->Send(message);
  const absl::StatusOr<v1::CoordinatorMessage> answer = session_->Await();
  if (!answer.ok()) {
    has_given_up_ = true;  // It cannot know which tensors the job has.
    session_->End(Unavailable("a change of the job's tensors was interrupted")).IgnoreError();
    return answer.status();
  }
  if (!answer->has_amended()) return session_->OutOfOrder();
  ZEROD_RETURN_IF_ERROR(zerod::FromProto(answer->amended().error()));
  if (spec.groups() != context_.job->spec.groups()) options_.group_settings.clear();
  absl::Status status = session_->CloseLanes(session_->step_timeout());
  context_.fingerprints.clear();
  context_.job = std::make_shared<JobMap>();
  status.Update(context_.job->SetSpec(spec));
  const Seat dealt_by = seat_;
  if (status.ok()) status = Admit(answer->amended().admitted());
  seat_ = dealt_by;
  return OnNewLanes(status);
}

ReaderOptions Membership::AsReader() const {
  return {
      .address = context_.coordinator.ToString(),
      .job = options_.job,
      .transport = options_.transport == Transport::kNccl ? Transport::kAuto : options_.transport,
      .timeout_s = options_.step_timeout_s,
      .interrupted = options_.interrupted,
      .credentials = options_.credentials};
}

absl::Status Membership::OnNewLanes(const absl::Status& status) {
  if (status.ok()) return status;
  const auto code = session_->device_hangs() ? absl::StatusCode::kDeadlineExceeded
                                             : absl::StatusCode::kUnavailable;
  session_->End(Fail(code, "it lost its lanes: ", status.message())).IgnoreError();
  return status;
}

absl::StatusOr<bool> Membership::Leave(const std::string& client_state) {
  ZEROD_RETURN_IF_ERROR(CheckClientState(client_state));
  has_given_up_ = true;
  v1::TrainerMessage message;
  message.mutable_leave()->set_pushed(step_.has_pushed());
  message.mutable_leave()->set_client_state(client_state);
  return session_->Leave(message);
}

bool Membership::MayRejoin() const {
  return !has_given_up_ && !session_->device_hangs() && IsTransient(session_->status());
}

bool Membership::MayResume() const {
  if (cannot_resume_ || has_given_up_) return false;
  if (!(session_->status().ok() ? notices_.is_cut_off.load() : MayRejoin())) return false;
  // What is left of a team takes no more steps, so nothing depends on what it had pushed.
  if (!notices_.team_loss().empty()) return true;
  return notices_.was_sent_away() && !step_.has_pushed() &&
         step_.Expect(Phase::kComputing, "Resume").ok();
}

absl::StatusOr<bool> Membership::Resume() {
  if (!MayResume()) return false;
  const absl::Status status = Return(/*resumes=*/true);
  if (cannot_resume_) return false;
  ZEROD_RETURN_IF_ERROR(status);
  return true;
}

absl::Status Membership::TryToReturn(bool resumes) {
  ZEROD_RETURN_IF_ERROR(session_->CloseLanes(session_->step_timeout()));
  step_.Restart(resumes);
  v1::TrainerMessage message;
  v1::Attach& attach = *message.mutable_attach();
  ZEROD_ASSIGN_OR_RETURN(attach, MakeAttach(options_, {}));
  *attach.mutable_spec() = context_.job->spec;
  attach.set_cohort(admitted_.cohort());
  attach.set_has_stepped(has_stepped_);
  if (resumes) *attach.mutable_resumes() = context_.stamp;
  ZEROD_RETURN_IF_ERROR(Enter(message));
  absl::Status status = Restore();
  if (!status.ok()) step_.Restart(resumes);  // No later call can go on with that load.
  return status;
}

absl::Status Membership::Return(bool resumes) {
  if (session_->status().ok()) session_->GiveUp();
  if (!MayRejoin()) return session_->status();
  absl::Status loss = session_->status();
  const auto check = [this] { return CheckInterrupt(options_.interrupted); };
  const absl::Time give_up = absl::Now() + session_->step_timeout();
  absl::Time reminder = absl::Now() + kReminder;
  for (int admissions = 0;;) {
    const absl::StatusOr<Address> found =
        rpc::LocateCoordinator(options_.address, absl::ZeroDuration(), check, options_.credentials);
    absl::Status status = found.status();
    bool may_retry = admitted_.is_durable() && absl::IsUnavailable(status);
    if (found.ok()) {
      const v1::Stamp before = context_.stamp;
      notices_.BeginReturn();
      context_.coordinator = *found;
      status = TryToReturn(resumes);
      const bool was_admitted = !SameStamp(before, context_.stamp);
      const bool is_refused =
          !was_admitted && (absl::IsFailedPrecondition(status) || absl::IsNotFound(status));
      // A rejoin that is cut short has forgotten what was pushed, so no Resume may follow it.
      cannot_resume_ = resumes ? is_refused : !status.ok();
      if (status.ok()) {
        notices_.EndReturn(/*with_team=*/!resumes);
        return status;
      }
      // A job that goes back to a checkpoint may have to wait for a daemon with room.
      may_retry = was_admitted ? IsTransient(status) && ++admissions < kMostAdmissions
                               : !absl::IsNotFound(status) &&
                                     (IsTransient(status) || absl::IsResourceExhausted(status));
    }
    session_->Supersede(loss).IgnoreError();
    if (absl::IsCancelled(status) || (resumes && cannot_resume_)) return status;
    if (!may_retry || absl::Now() >= give_up) {
      has_given_up_ = true;
      const bool adds_a_cause = found.ok()
                                    ? !absl::IsNotFound(status)
                                    : admitted_.is_durable() || absl::IsUnauthenticated(status);
      if (!adds_a_cause) return loss;
      const bool is_late = may_retry || absl::IsDeadlineExceeded(status);
      return session_->Supersede(Fail(is_late ? absl::StatusCode::kDeadlineExceeded : loss.code(),
                                      loss.message(),
                                      "; this trainer cannot return: ", status.message()));
    }
    if (absl::Now() >= reminder && options_.on_long_wait) {
      reminder += kReminder;
      options_.on_long_wait(absl::StrCat("the job to go on (", status.message(), ")"));
    }
    const absl::Duration pause =
        admissions > 1 ? std::min(kPause * (1 << admissions), kLongestPause) : kPause;
    for (const absl::Time end = std::min(absl::Now() + pause, give_up); absl::Now() < end;) {
      absl::SleepFor(Deadline::kSlice);
      ZEROD_RETURN_IF_ERROR(check());
    }
  }
}

}  // namespace zerod::client
