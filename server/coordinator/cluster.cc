#include "server/coordinator/cluster.h"

#include <algorithm>

#include "common/messages.h"
#include "common/status.h"
#include "common/text.h"

namespace zerod::server {
namespace {

absl::Status NoSuchJob(const std::string& name) {
  return Fail(absl::StatusCode::kNotFound, "there is no job '", name, "'");
}

}  // namespace

Job::Context Cluster::JobContext() {
  return {failed_launches_,
          outbox_,
          new_id_,
          [this](PeerId daemon) { return RoomOn(daemon); },
          [this](const JobSetup& job) { return OffersFor(job); },
          options_.now,
          [this](const std::string& daemon_id) {
            // An etcd that has lost writes has lost the registrations too, until they are renewed.
            const bool is_unsure = recovery_.has_lost_writes() && age_ < leases_.lease;
            return options_.election == 0 || is_unsure
                       ? std::nullopt
                       : std::optional(registered_.contains(daemon_id));
          }};
}

absl::Status Cluster::Restore(const v1::StoredJob& stored) {
  if (stored.has_parked()) {
    absl::StatusOr<std::unique_ptr<Job>> job = Job::Restore(stored, leases_, JobContext());
    if (!job.ok()) {
      const std::string& name = stored.name();
      absl::Status damage = Annotate(job.status(), "the record of job '" + name + "' is damaged");
      recovery_.NoteDamage({[name](const std::string& other) { return other == name; },
                            std::string(damage.message())});
      return damage;
    }
    outbox_.Note(LogLevel::kInfo, "job '", stored.name(), "' waits for its daemons, at step ",
                 stored.parked().progress().step());
    recovery_.NoteJob(stored.parked().stamp().job_id());
    jobs_[stored.parked().stamp().job_id()] = *std::move(job);
    return absl::OkStatus();
  }
  outbox_.Note(LogLevel::kWarning, "job '", stored.name(), "' was not stopped in good order, and ",
               stored.checkpoint().empty() ? "has no checkpoint" : "goes back to ",
               stored.checkpoint());
  lost_[stored.name()] = {stored};
  recovery_.NoteInterrupted(stored);
  if (stored.checkpoint().empty()) Forget(stored.name());
  return absl::OkStatus();
}

void Cluster::Forget(const std::string& lost_job) {
  outbox_.records.emplace_back(lost_job, std::nullopt);
  lost_.erase(outbox_.records.back().first);
}

void Cluster::OnOpened(PeerId peer, const Caller& caller) { strangers_[peer] = {caller}; }

absl::Status Cluster::CheckOwner(const std::string& job, const Caller& caller) const {
  const Job* const live = FindJob(job);
  const auto lost = lost_.find(job);
  if ((live == nullptr || caller.MayReach(live->owner().name())) &&
      (lost == lost_.end() || caller.MayReach(lost->second.record.owner().name()))) {
    return absl::OkStatus();
  }
  return Fail(absl::StatusCode::kPermissionDenied, "job '", job, "' belongs to another token");
}

void Cluster::OnTrainer(PeerId peer, const v1::TrainerMessage& message) {
  if (const auto found = job_of_.find(peer); found != job_of_.end()) {
    return found->second->OnTrainer(peer, message);
  }
  const absl::Status status = message.has_attach() ? Attach(peer, message.attach())
                                                   : Refused("the first message must be Attach");
  if (status.ok()) {
    strangers_.erase(peer);
  } else {
    outbox_.Note(LogLevel::kWarning, "refused a trainer: ", status.message());
    outbox_.ended.emplace_back(peer, status);
  }
}

absl::Status Cluster::Attach(PeerId peer, const v1::Attach& attach) {
  ZEROD_RETURN_IF_ERROR(CheckAttach(attach));
  const Caller& caller = strangers_.at(peer).caller;
  ZEROD_RETURN_IF_ERROR(CheckOwner(attach.job(), caller));
  ZEROD_RETURN_IF_ERROR(CheckFeatures(attach));
  Job* job = FindJob(attach.job());
  if (job != nullptr) job->ExpireLapsed();
  // The step that a stop waits for may need a trainer that resumes it.
  if (is_stopping_ && !attach.has_resumes()) return Unavailable("it is stopping");
  const bool returns = !attach.cohort().empty();
  if (!returns) ZEROD_RETURN_IF_ERROR(failed_launches_.Check(caller, attach));
  if (job == nullptr || job->ended()) {
    const auto lost = lost_.find(attach.job());
    const absl::Status record = recovery_.CheckRecord(attach.job());
    const bool is_unknown = attach.has_resumes() || (returns && lost == lost_.end());
    // A daemon may yet bring a record that the store lacks.
    const bool may_learn = age_ < leases_.lease &&
                           (!record.ok() || (returns && lost == lost_.end() && options_.history));
    if (may_learn || (AwaitsDaemons() && !is_unknown)) {
      return absl::AlreadyExistsError("the coordinator's daemons are still joining");
    }
    ZEROD_RETURN_IF_ERROR(record);
    if (is_unknown) return NoSuchJob(attach.job());
    const absl::StatusOr<Job*> created =
        CreateJob(attach, lost == lost_.end() ? nullptr : &lost->second.record, caller);
    if (!created.ok()) {
      if (!returns) {
        failed_launches_.Remember({caller.name, attach.job(), attach.launch(), created.status()});
      }
      return created.status();
    }
    job = *created;
  }
  ZEROD_RETURN_IF_ERROR(job->Attach(peer, attach));
  job_of_[peer] = job;
  return absl::OkStatus();
}

void Cluster::OnReader(PeerId peer, const v1::ReaderMessage& message) {
  if (const auto found = job_of_.find(peer); found != job_of_.end()) {
    return found->second->OnReader(peer, message);
  }
  const absl::Status status = message.has_open() ? OpenRead(peer, message.open())
                                                 : Refused("the first message must be OpenRead");
  if (!status.ok()) outbox_.ended.emplace_back(peer, status);
}

absl::Status Cluster::OpenRead(PeerId peer, const v1::OpenRead& open) {
  ZEROD_RETURN_IF_ERROR(CheckOpenRead(open));
  ZEROD_RETURN_IF_ERROR(CheckOwner(open.job(), strangers_.at(peer).caller));
  Job* const job = FindJob(open.job());
  if (job == nullptr) return NoSuchJob(open.job());
  ZEROD_RETURN_IF_ERROR(job->OpenRead(peer, open));
  strangers_.erase(peer);
  job_of_[peer] = job;
  return absl::OkStatus();
}

void Cluster::Lose(PeerId peer, const absl::Status& why) {
  if (const auto found = job_of_.find(peer); found != job_of_.end()) {
    return found->second->Lose(peer, why);
  }
  if (daemons_.contains(peer)) LoseDaemon(peer, why);
  outbox_.ended.emplace_back(peer, why);
}

void Cluster::Tick(absl::Duration elapsed) {
  age_ += elapsed;
  const absl::Status silence =
      Fail(absl::StatusCode::kAborted, "it was silent for ", absl::FormatDuration(leases_.lease));
  for (auto& [peer, stranger] : strangers_) {
    if ((stranger.silent += elapsed) >= leases_.lease) outbox_.ended.emplace_back(peer, silence);
  }
  for (auto next = lost_.begin(); next != lost_.end();) {
    auto& [name, lost] = *next++;
    lost.age += elapsed;
    if (lost.age >= kLeasesOfGrace * leases_.lease) lost.record.clear_trainers();
    if (lost.record.ephemeral() && lost.age >= absl::Hours(1)) Forget(name);
  }
  CountMissingShards();
  if (jobs_.empty()) return;  // an idle cluster sends nothing
  const bool ping = (since_ping_ += elapsed) >= leases_.lease / 8;
  if (ping) since_ping_ = absl::ZeroDuration();
  std::vector<PeerId> lost;
  for (auto& [peer, daemon] : daemons_) {
    if ((daemon.silent += elapsed) >= leases_.lease) lost.push_back(peer);
    const auto holds_up = [peer = peer](const auto& job) { return job.second->HoldsUp(peer); };
    if (ping)
      outbox_.To(peer).mutable_ping()->set_awaits_step(std::ranges::any_of(jobs_, holds_up));
  }
  for (PeerId peer : lost) Lose(peer, silence);
  for (const auto& [id, job] : jobs_) job->Tick(elapsed);
}

absl::Status Cluster::DeleteJob(const v1::DeleteJobRequest& request, const Caller& caller) {
  ZEROD_RETURN_IF_ERROR(CheckName("the job's name", request.name()));
  ZEROD_RETURN_IF_ERROR(CheckOwner(request.name(), caller));
  Job* const job = FindJob(request.name());
  const bool is_lost = lost_.contains(request.name()) ||
                       (caller.is_admin && !recovery_.CheckRecord(request.name()).ok());
  if (job == nullptr && !is_lost) return NoSuchJob(request.name());
  if (job != nullptr && job->trainers() > 0 && !request.force()) {
    return Refused("job '", request.name(), "' has trainers; stop them first, or use --force");
  }
  recovery_.NoteDeletion(request.name());
  if (is_lost) Forget(request.name());
  if (job == nullptr) return absl::OkStatus();
  job->End(Fail(absl::StatusCode::kAborted, "job '", request.name(), "' was deleted"));
  return absl::OkStatus();
}

Outbox Cluster::Flush() {
  LetDaemonsGo();
  for (const auto& [id, job] : jobs_) {
    if (job->has_weights()) lost_.erase(job->name());
    if (job->remains()) lost_[job->name()] = {*job->remains()};
  }
  for (const auto& [name, record] : outbox_.records) recovery_.NoteWrite(name);
  for (const auto& [peer, why] : outbox_.ended) {
    strangers_.erase(peer);
    job_of_.erase(peer);
  }
  std::erase_if(jobs_, [](const auto& entry) { return entry.second->ended(); });
  return std::exchange(outbox_, {});
}

v1::ClusterStatus Cluster::Describe(const Caller& caller) const {
  v1::ClusterStatus status;
  for (const auto& [peer, daemon] : daemons_) {
    v1::DaemonStatus& row = *status.add_daemons() = DescribeDaemon(daemon.hello);
    row.set_memory_used_bytes(daemon.used_bytes);
    row.set_is_draining(daemon.is_draining);
    int gpu = 0;
    for (const uint64_t bytes : UsedGpuBytes(peer)) row.mutable_gpus(gpu++)->set_used_bytes(bytes);
  }
  for (const auto& [id, job] : jobs_) {
    if (caller.MayReach(job->owner().name())) *status.add_jobs() = job->Describe();
  }
  for (const auto& [name, lost] : lost_) {
    if (FindJob(name) != nullptr || !caller.MayReach(lost.record.owner().name())) continue;
    v1::JobStatus& row = *status.add_jobs();
    row.set_name(name);
    row.set_ephemeral(lost.record.ephemeral());
    row.set_phase("lost");
    row.set_owner(lost.record.owner().name());
    row.set_last_checkpoint(lost.record.checkpoint());
  }
  if (caller.is_admin) {
    for (const std::string& fault : recovery_.Faults()) status.add_record_faults(fault);
  }
  // These two are in a client's words, which no check has made plain.
  for (v1::JobStatus& row : *status.mutable_jobs()) {
    row.set_last_checkpoint(Printable(row.last_checkpoint()));
    row.set_last_save_error(Printable(row.last_save_error()));
  }
  std::sort(status.mutable_jobs()->begin(), status.mutable_jobs()->end(),
            [](const v1::JobStatus& a, const v1::JobStatus& b) { return a.name() < b.name(); });
  return status;
}

bool Cluster::IsNeeded() const {
  return std::any_of(jobs_.begin(), jobs_.end(),
                     [](const auto& entry) { return entry.second->IsNeeded(); });
}

Job* Cluster::FindJob(const std::string& name) const {
  for (const auto& [id, job] : jobs_) {
    if (job->name() == name) return job.get();
  }
  return nullptr;
}

}  // namespace zerod::server
