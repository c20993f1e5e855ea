// How a trainer follows its job: to other daemons, through their restarts, and back to a
// checkpoint.
#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "client/convert.h"
#include "client/loader.h"
#include "client/trainer_impl.h"
#include "common/gpu/await.h"
#include "common/gpu/release.h"
#include "common/messages.h"
#include "common/rpc/locate.h"

namespace zerod {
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

// It is not heeded at first, so that it costs the lanes' memory only if the device is stuck or very
// busy.
std::function<absl::Status()> LateInterrupt(const TrainerOptions& options) {
  return [&options, from = absl::Now() + absl::Seconds(1)] {
    return absl::Now() < from ? absl::OkStatus() : client::CheckInterrupt(options.interrupted);
  };
}

}  // namespace

absl::Status Trainer::Impl::AwaitDevice(absl::Duration patience) {
  absl::StatusOr<Device::Event> mark = options.device->Mark();
  if (!mark.ok()) return mark.status();
  const uint64_t ticket = fetcher.Start([this, patience, mark = *std::move(mark)] {
    return gpu::Await(mark, patience, [this] {
      return fetcher.dropping() ? absl::CancelledError("interrupted") : absl::OkStatus();
    });
  });
  const absl::Status status = fetcher.Await(ticket, LateInterrupt(options));
  fetcher.Drop(ticket);
  return status;
}

absl::Status Trainer::Impl::CloseLanes(absl::Duration patience) {
  if (data) old_fingerprints = std::move(data->fingerprints().hashes());
  std::unique_ptr<client::DataPath> lanes = std::move(data);
  if (!options.device) return absl::OkStatus();
  absl::Status status =
      device_hangs ? absl::DeadlineExceededError("the GPU hangs") : AwaitDevice(patience);
  if (lanes) lanes->Close();
  if (absl::IsDeadlineExceeded(status) || absl::IsCancelled(status)) {
    gpu::Abandon(std::move(lanes));
  } else {
    // A device that is broken holds nothing up. Other streams than the caller's still may.
    status = gpu::Release(std::move(lanes), patience, LateInterrupt(options));
  }
  if (!status.ok()) gpu::Abandon(options.device);  // or a late release might destroy it
  device_hangs |= absl::IsDeadlineExceeded(status);
  return status;
}

absl::Status Trainer::Impl::OnNewLanes(const absl::Status& status) {
  if (status.ok()) return status;
  const auto code =
      device_hangs ? absl::StatusCode::kDeadlineExceeded : absl::StatusCode::kUnavailable;
  End(Fail(code, "it lost its lanes: ", status.message())).IgnoreError();
  return status;
}

absl::Status Trainer::Impl::FollowMove() {
  ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, Await());
  if (!answer.has_admitted()) return OutOfTurn();
  absl::Status status = CloseLanes(step_timeout());
  if (status.ok()) status = OpenLanes(answer.admitted());
  return OnNewLanes(status);
}

absl::Status Trainer::Impl::AttachAgain(bool resumes) {
  ZEROD_RETURN_IF_ERROR(CloseLanes(step_timeout()));
  failure = push_failure = absl::OkStatus();
  is_ending = is_cut_off = false;
  turn = Turn::kComputing;
  unread.reset();
  decided.reset();
  last_push.reset();
  grant.reset();
  if (!resumes) abandon.clear();
  v1::TrainerMessage message;
  ZEROD_ASSIGN_OR_RETURN(*message.mutable_attach(), client::MakeAttach(options, {}));
  *message.mutable_attach()->mutable_spec() = job->spec;
  message.mutable_attach()->set_cohort(cohort);
  message.mutable_attach()->set_has_stepped(has_stepped);
  if (resumes) *message.mutable_attach()->mutable_resumes() = stamp;
  ZEROD_ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, Knock(message));
  return answer.has_admitted() ? OpenLanes(answer.admitted()) : OutOfTurn();
}

absl::Status Trainer::Restore() {
  Impl& self = *impl_;
  const std::string path = std::exchange(self.restore_from, {});
  if (path.empty()) return absl::OkStatus();
  const size_t slash = path.rfind('/');
  self.is_restoring = !self.lineage.run().empty();  // a coordinator of 0.1.0 names no run
  const absl::Cleanup end = [&self] { self.is_restoring = false; };
  ZEROD_ASSIGN_OR_RETURN(const Loaded loaded, Load({.directory = path.substr(0, slash + 1),
                                                    .tag = path.substr(slash + 1)}));
  if (client::IsStorageFailure(loaded.error)) {
    return Unavailable("job '", self.options.job, "' cannot go back to ", path,
                       " for now: ", loaded.error.message());
  }
  if (loaded.path.empty()) {
    return Fail(absl::StatusCode::kDataLoss, "job '", self.options.job,
                "' has lost its state, and cannot go back to ", path, " (", loaded.error.message(),
                "); zeroctl delete gives the job up");
  }
  self.admission.progress = loaded.progress;
  self.admission.restored_from = loaded.path;
  return absl::OkStatus();
}

bool Trainer::MayRejoin() const {
  return getpid() == impl_->pid && !impl_->has_given_up && !impl_->device_hangs &&
         IsTransient(impl_->failure);
}

bool Trainer::MayResume() const {
  const Impl& self = *impl_;
  if (!self.takes_holds || self.cannot_resume || self.has_given_up) return false;
  if (!(self.Usable().ok() ? IsCutOff() : MayRejoin())) return false;
  // What is left of a team takes no more steps, so nothing depends on what it had pushed.
  if (!TeamLoss().empty()) return true;
  return WasSentAway() && self.turn == Impl::Turn::kComputing && !HasPushed();
}

absl::StatusOr<bool> Trainer::Resume() {
  if (!MayResume()) return false;
  const absl::Status status = Return(/*resumes=*/true);
  if (impl_->cannot_resume) return false;
  ZEROD_RETURN_IF_ERROR(status);
  return true;
}

absl::Status Trainer::Rejoin() { return Return(/*resumes=*/false); }

absl::Status Trainer::Return(bool resumes) {
  Impl& self = *impl_;
  if (self.Usable().ok()) {
    absl::Status why = self.session->Health(kPause);
    why.Update(Unavailable("it gave up its membership"));
    self.End(why).IgnoreError();
  }
  if (!MayRejoin()) return self.Usable();
  absl::Status loss = self.failure;
  const auto check = [&self] { return client::CheckInterrupt(self.options.interrupted); };
  const absl::Time give_up = absl::Now() + self.step_timeout();
  absl::Time reminder = absl::Now() + kReminder;
  for (int admissions = 0;;) {
    const absl::StatusOr<Address> found = rpc::LocateCoordinator(
        self.options.address, absl::ZeroDuration(), check, self.options.credentials);
    absl::Status status = found.status();
    bool may_pass = self.is_durable && absl::IsUnavailable(status);
    if (found.ok()) {
      self.coordinator = *found;
      const v1::Stamp before = self.stamp;
      self.tidings.BeginReturn();
      if (status = self.AttachAgain(resumes); status.ok()) status = Restore();
      const bool was_admitted = !SameStamp(before, self.stamp);
      const bool is_refused =
          !was_admitted && (absl::IsFailedPrecondition(status) || absl::IsNotFound(status));
      // A rejoin that is cut short has forgotten what was pushed, so no Resume may follow it.
      self.cannot_resume = resumes ? is_refused : !status.ok();
      if (status.ok()) {
        self.tidings.EndReturn(/*with_team=*/!resumes);
        return status;
      }
      // A job that goes back to a checkpoint may have to wait for a daemon with room.
      may_pass = was_admitted ? IsTransient(status) && ++admissions < kMostAdmissions
                              : !absl::IsNotFound(status) &&
                                    (IsTransient(status) || absl::IsResourceExhausted(status));
    }
    self.End(loss).IgnoreError();
    self.failure = loss;
    if (absl::IsCancelled(status) || (resumes && self.cannot_resume)) return status;
    if (!may_pass || absl::Now() >= give_up) {
      self.has_given_up = true;
      const bool is_news = found.ok() ? !absl::IsNotFound(status)
                                      : self.is_durable || absl::IsUnauthenticated(status);
      if (!is_news) return loss;
      const bool is_late = may_pass || absl::IsDeadlineExceeded(status);
      return self.failure =
                 Fail(is_late ? absl::StatusCode::kDeadlineExceeded : loss.code(), loss.message(),
                      "; this trainer cannot return: ", status.message());
    }
    if (absl::Now() >= reminder && self.options.on_long_wait) {
      reminder += kReminder;
      self.options.on_long_wait(absl::StrCat("the job to go on (", status.message(), ")"));
    }
    const absl::Duration pause =
        admissions > 1 ? std::min(kPause * (1 << admissions), kLongestPause) : kPause;
    for (const absl::Time end = std::min(absl::Now() + pause, give_up); absl::Now() < end;) {
      absl::SleepFor(Deadline::kSlice);
      ZEROD_RETURN_IF_ERROR(check());
    }
  }
}

}  // namespace zerod
