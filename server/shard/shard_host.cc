#include "server/shard/shard_host.h"

#include "server/log.h"

namespace zerod::server {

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
  const std::string& job_id = command.stamp().job_id();
  auto found = workers_.find(job_id);
  if (found == workers_.end()) {
    if (!command.has_create_shard()) return;
    found = workers_.emplace(job_id, NewWorker()).first;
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
    }
  }
}

absl::Status ShardHost::Load(const std::function<absl::Status()>& check) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> files, state_->ShardFiles());
  for (const std::string& file : files) {
    auto worker = NewWorker();
    const absl::StatusOr<v1::Stamp> stamp = worker->Load(file, check);
    if (absl::IsDataLoss(stamp.status())) {
      Log(LogLevel::kError, stamp.status().message());
      continue;
    }
    ZEROD_RETURN_IF_ERROR(
        Annotate(stamp.status(), "cannot take up " + state_->directory().PathOf(file)));
    absl::MutexLock lock(&mutex_);
    workers_[stamp->job_id()] = std::move(worker);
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
  for (ShardWorker* worker : workers) status.Update(worker->Save(check));
  return status;
}

std::shared_ptr<Shard> ShardHost::Find(const std::string& job_id) {
  absl::MutexLock lock(&mutex_);
  const auto found = workers_.find(job_id);
  return found == workers_.end() ? nullptr : found->second->shard();
}

}  // namespace zerod::server
