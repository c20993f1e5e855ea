#include "server/shard/shard_host.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/status.h"
#include "server/log.h"
#include "server/state/state_file.h"

namespace zerod::server {
namespace {

constexpr absl::Duration kPauseForBusyShards = absl::Milliseconds(10);

}  // namespace

ShardHost::ShardHost(Resources resources, const StateDirectory* state)
    : resources_(std::move(resources)), state_(state) {}

ShardHost::~ShardHost() = default;

std::unique_ptr<ShardWorker> ShardHost::NewWorker() {
  return std::make_unique<ShardWorker>(resources_, state_,
                                       [this](const v1::DaemonMessage& message) {
                                         absl::MutexLock lock(&reply_mutex_);
                                         if (reply_) reply_(message);
                                       });
}

void ShardHost::Execute(v1::DaemonCommand command, const Reply& reply) {
  {
    absl::MutexLock lock(&reply_mutex_);
    reply_ = reply;
  }
  absl::MutexLock lock(&mutex_);
  std::erase_if(dropped_,
                [](const std::unique_ptr<ShardWorker>& worker) { return worker->finished(); });
  const std::string job_id =
      (command.has_record() ? command.record().summary().stamp() : command.stamp()).job_id();
  auto found = workers_.find(job_id);
  if (found == workers_.end()) {
    if (!command.has_create_shard()) return;
    found = workers_.emplace(job_id, NewWorker()).first;
  }
  if (command.has_record()) {
    v1::DaemonMessage answer;
    *answer.mutable_stamp() = command.record().summary().last_change();
    answer.set_draft_kept(command.record().kind() == v1::RecordCopy::KIND_DRAFT);
    found->second->Keep(std::move(*command.mutable_record()));
    if (answer.draft_kept()) reply(answer);
    return;
  }
  if (!command.has_drop_shard()) return found->second->Queue(std::move(command));
  found->second->Drop(/*with_file=*/true);
  dropped_.push_back(std::move(found->second));
  workers_.erase(found);
}

size_t ShardHost::Orphan() {
  absl::MutexLock lock(&mutex_);
  const size_t before = workers_.size();
  for (auto next = workers_.begin(); next != workers_.end();) {
    const auto each = next++;
    if (each->second->standing()) {
      each->second->Orphan();
      continue;
    }
    each->second->Drop(/*with_file=*/true);
    dropped_.push_back(std::move(each->second));
    workers_.erase(each);
  }
  return before - workers_.size();
}

bool ShardHost::AreAllKept() {
  absl::MutexLock lock(&mutex_);
  return std::ranges::all_of(
      workers_, [](const auto& entry) { return entry.second->standing().has_value(); });
}

bool ShardHost::IsEmpty() {
  absl::MutexLock lock(&mutex_);
  return workers_.empty();
}

std::vector<v1::JobStatus> ShardHost::Describe() {
  std::vector<std::shared_ptr<Shard>> shards;  // to be let go of without the lock
  std::vector<v1::JobStatus> jobs;
  absl::MutexLock lock(&mutex_);
  for (const auto& [job_id, worker] : workers_) {
    const Shard* const shard = shards.emplace_back(worker->shard()).get();
    if (shard == nullptr) continue;
    v1::JobStatus& job = jobs.emplace_back();
    job.set_name(shard->job());
    job.set_id(job_id);
    job.set_owner(shard->owner());
    const std::optional<ShardWorker::Standing> standing = worker->standing();
    job.set_phase(standing && standing->is_parked ? "suspended" : "unknown");
    job.add_shards()->set_chunks(shard->store().chunks().size());
  }
  return jobs;
}

void ShardHost::AddStamps(v1::Hello& hello) {
  absl::MutexLock lock(&mutex_);
  for (const auto& [job_id, worker] : workers_) {
    if (const std::optional<ShardWorker::Standing> standing = worker->standing()) {
      *(standing->is_parked ? hello.add_parked() : hello.add_live()) = standing->stamp;
      if (standing->is_as_loaded) hello.set_has_loaded_shards(true);
      if (standing->is_saved) hello.add_saved_jobs(job_id);
      if (auto summary = worker->RecordSummary()) *hello.add_records() = *std::move(summary);
    }
  }
  hello.mutable_unread_jobs()->Add(unread_jobs_.begin(), unread_jobs_.end());
}

absl::Status ShardHost::TakeUp(const std::string& file,
                               const std::function<absl::Status()>& check) {
  auto worker = NewWorker();
  ZEROD_ASSIGN_OR_RETURN(const v1::Stamp stamp, worker->Load(file, check));
  absl::MutexLock lock(&mutex_);
  workers_[stamp.job_id()] = std::move(worker);
  return absl::OkStatus();
}

absl::StatusOr<v1::StoredJob> ShardHost::Record(const std::string& job_id,
                                                v1::RecordCopy::Kind kind) {
  absl::MutexLock lock(&mutex_);
  const auto found = workers_.find(job_id);
  if (found == workers_.end()) return Unavailable("the shard whose record is wanted has gone");
  return found->second->Record(kind);
}

absl::StatusOr<std::shared_ptr<Shard>> ShardHost::PinWithRecord(const v1::PinShardRequest& request,
                                                                const Caller& caller,
                                                                v1::PinShardReply& reply) {
  std::vector<std::shared_ptr<Shard>> shards;  // to be let go of without the lock
  absl::MutexLock lock(&mutex_);
  for (const auto& [job_id, worker] : workers_) {
    const Shard* const shard = shards.emplace_back(worker->shard()).get();
    if (shard == nullptr || shard->job() != request.job() || !caller.MayReach(shard->owner())) {
      continue;
    }
    ZEROD_RETURN_IF_ERROR(worker->PinWithRecord(request, reply));
    return shards.back();
  }
  return Fail(absl::StatusCode::kNotFound, "it has no shard of job '", request.job(), "'");
}

absl::Status ShardHost::Load(const std::function<absl::Status()>& check) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> files, state_->ShardFiles());
  for (const std::string& file : files) {
    if (TakeUp(file, check).ok()) continue;
    // A damaged header can cause any error, and a read may fail only once.
    const absl::Status fault = VerifyStateFile(state_->directory(), file, check);
    if (fault.ok() || absl::IsCancelled(fault)) {
      ZEROD_RETURN_IF_ERROR(Annotate(fault.ok() ? TakeUp(file, check) : fault,
                                     "cannot take up " + state_->directory().PathOf(file)));
    } else if (absl::IsDataLoss(fault)) {
      const absl::StatusOr<std::string> kept = state_->SetAsideDamaged(file);
      Log(LogLevel::kError, fault.message(), kept.ok() ? "; it is now " + *kept : "");
    } else {
      Log(LogLevel::kError, fault.message(),
          "; its job waits until this daemon is started again, with that file mended or removed");
      absl::MutexLock lock(&mutex_);
      unread_jobs_.push_back(StateDirectory::JobHashOf(file));
    }
  }
  return absl::OkStatus();
}

absl::Status ShardHost::Save(const std::function<absl::Status()>& check) {
  std::vector<ShardWorker*> workers;
  {
    absl::MutexLock lock(&mutex_);
    workers.reserve(workers_.size());
    for (const auto& [job_id, worker] : workers_) workers.push_back(worker.get());
  }
  absl::Status status;
  // One that hangs must not keep the others from being saved.
  while (!workers.empty()) {
    const auto idle = std::ranges::find_if(workers, &ShardWorker::Quiesce);
    if (idle == workers.end()) {
      absl::SleepFor(kPauseForBusyShards);
      continue;
    }
    status.Update((*idle)->Save(check));
    status.Update(check());
    workers.erase(idle);
  }
  return status;
}

std::shared_ptr<Shard> ShardHost::Find(const std::string& job_id) {
  absl::MutexLock lock(&mutex_);
  const auto found = workers_.find(job_id);
  return found == workers_.end() ? nullptr : found->second->shard();
}

}  // namespace zerod::server
