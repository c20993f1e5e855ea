#include "server/shard/shard_registry.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/status.h"
#include "server/log.h"
#include "server/state/state_directory.h"
#include "server/state/state_file.h"

namespace zerod::server {
namespace {

constexpr absl::Duration kPauseForBusyShards = absl::Milliseconds(10);

}  // namespace

std::unique_ptr<CommandQueue> ShardRegistry::NewQueue() {
  const auto tell = [this](const v1::DaemonMessage& message) {
    absl::MutexLock lock(&reply_mutex_);
    if (reply_) reply_(message);
  };
  return std::make_unique<CommandQueue>(resources_, tell);
}

void ShardRegistry::Execute(v1::DaemonCommand command, const Shard::Tell& reply) {
  {
    absl::MutexLock lock(&reply_mutex_);
    reply_ = reply;
  }
  absl::MutexLock lock(&mutex_);
  std::erase_if(dropped_,
                [](const std::unique_ptr<CommandQueue>& queue) { return queue->finished(); });
  const std::string job_id =
      (command.has_record() ? command.record().summary().stamp() : command.stamp()).job_id();
  auto found = queues_.find(job_id);
  if (found == queues_.end()) {
    if (!command.has_create_shard()) return;
    found = queues_.emplace(job_id, NewQueue()).first;
  }
  if (command.has_record()) {
    v1::DaemonMessage answer;
    *answer.mutable_stamp() = command.record().summary().last_change();
    answer.set_draft_kept(command.record().kind() == v1::RecordCopy::KIND_DRAFT);
    found->second->KeepRecord(std::move(*command.mutable_record()));
    if (answer.draft_kept()) reply(answer);
    return;
  }
  if (!command.has_drop_shard()) return found->second->Add(std::move(command));
  found->second->Drop(/*with_file=*/true);
  dropped_.push_back(std::move(found->second));
  queues_.erase(found);
}

size_t ShardRegistry::OnCoordinatorLost() {
  absl::MutexLock lock(&mutex_);
  return absl::erase_if(queues_, [this](auto& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const bool is_kept = entry.second->IsRecoverable();
    is_kept ? entry.second->OnCoordinatorLost() : entry.second->Drop(/*with_file=*/true);
    if (!is_kept) dropped_.push_back(std::move(entry.second));
    return !is_kept;
  });
}

bool ShardRegistry::AreAllRecoverable() {
  absl::MutexLock lock(&mutex_);
  return std::ranges::all_of(queues_,
                             [](const auto& entry) { return entry.second->IsRecoverable(); });
}

bool ShardRegistry::IsEmpty() {
  absl::MutexLock lock(&mutex_);
  return queues_.empty();
}

std::vector<v1::JobStatus> ShardRegistry::Describe() {
  std::vector<std::shared_ptr<Shard>> shards;  // They are released after the lock.
  std::vector<v1::JobStatus> jobs;
  absl::MutexLock lock(&mutex_);
  for (const auto& [job_id, queue] : queues_) {
    const Shard* const shard = shards.emplace_back(queue->shard()).get();
    if (shard == nullptr) continue;
    v1::JobStatus& job = jobs.emplace_back();
    job.set_name(shard->job());
    job.set_id(job_id);
    job.set_owner(shard->owner());
    job.set_phase(queue->IsParked() ? "suspended" : "unknown");
    job.add_shards()->set_chunks(shard->store().chunks().size());
  }
  return jobs;
}

void ShardRegistry::AddStamps(v1::Hello& hello) {
  absl::MutexLock lock(&mutex_);
  for (const auto& [job_id, queue] : queues_) queue->AddStamp(hello);
  hello.mutable_unread_jobs()->Add(unread_jobs_.begin(), unread_jobs_.end());
}

absl::Status ShardRegistry::LoadFile(const std::string& file,
                                     const std::function<absl::Status()>& check) {
  auto queue = NewQueue();
  ZEROD_ASSIGN_OR_RETURN(const v1::Stamp stamp, queue->Load(file, check));
  absl::MutexLock lock(&mutex_);
  queues_[stamp.job_id()] = std::move(queue);
  return absl::OkStatus();
}

absl::StatusOr<v1::StoredJob> ShardRegistry::Record(const std::string& job_id,
                                                    v1::RecordCopy::Kind kind) {
  absl::MutexLock lock(&mutex_);
  const auto found = queues_.find(job_id);
  if (found == queues_.end()) return Unavailable("the shard whose record is wanted has gone");
  return found->second->Record(kind);
}

absl::StatusOr<std::shared_ptr<Shard>> ShardRegistry::PinWithRecord(
    const v1::PinShardRequest& request, const Caller& caller, v1::PinShardReply& reply) {
  std::vector<std::shared_ptr<Shard>> shards;  // They are released after the lock.
  absl::MutexLock lock(&mutex_);
  for (const auto& [job_id, queue] : queues_) {
    const Shard* const shard = shards.emplace_back(queue->shard()).get();
    if (shard == nullptr || shard->job() != request.job() || !caller.MayReach(shard->owner())) {
      continue;
    }
    ZEROD_RETURN_IF_ERROR(queue->PinWithRecord(request, reply));
    return shards.back();
  }
  return Fail(absl::StatusCode::kNotFound, "it has no shard of job '", request.job(), "'");
}

absl::Status ShardRegistry::Load(const std::function<absl::Status()>& check) {
  const StateDirectory& state = *resources_.state;
  ZEROD_ASSIGN_OR_RETURN(const auto files, state.FilesEndingIn(kShardSuffix));
  for (const std::string& file : files) {
    if (LoadFile(file, check).ok()) continue;
    // A damaged header can cause any error, and a read may fail only once.
    const absl::Status fault = StateFileReader::Verify(state.directory(), file, check);
    if (fault.ok() || absl::IsCancelled(fault)) {
      ZEROD_RETURN_IF_ERROR(Annotate(fault.ok() ? LoadFile(file, check) : fault,
                                     "cannot take up " + state.directory().PathOf(file)));
    } else if (absl::IsDataLoss(fault)) {
      const absl::StatusOr<std::string> kept = state.SetAsideDamaged(file);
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

absl::Status ShardRegistry::Save(const std::function<absl::Status()>& check) {
  std::vector<CommandQueue*> queues;
  {
    absl::MutexLock lock(&mutex_);
    queues.reserve(queues_.size());
    for (const auto& [job_id, queue] : queues_) queues.push_back(queue.get());
  }
  absl::Status status;
  // A shard that hangs must not keep the others from being saved.
  while (!queues.empty()) {
    const auto idle = std::ranges::find_if(queues, &CommandQueue::Quiesce);
    if (idle == queues.end()) {
      absl::SleepFor(kPauseForBusyShards);
      continue;
    }
    status.Update((*idle)->Save(check));
    status.Update(check());
    queues.erase(idle);
  }
  return status;
}

std::shared_ptr<Shard> ShardRegistry::Find(const std::string& job_id) {
  absl::MutexLock lock(&mutex_);
  const auto found = queues_.find(job_id);
  return found == queues_.end() ? nullptr : found->second->shard();
}

}  // namespace zerod::server
