#include "server/shard/shard_host.h"

#include <atomic>
#include <chrono>
#include <deque>
#include <thread>

#include "common/deadline.h"
#include "server/log.h"
#include "server/shard/shard_keeper.h"

namespace zerod::server {

class ShardHost::Worker {
 public:
  explicit Worker(ShardHost& host)
      : keeper_(std::in_place, host.resources_, host.state_,
                ShardKeeper::Hooks{
                    .tell =
                        [this, &host](const v1::DaemonMessage& message) {
                          host.Tell(message.has_measurement() ? WithUpdateTime(message) : message);
                        },
                    .publish = [this](std::shared_ptr<Shard> shard) { Publish(std::move(shard)); },
                    .check = [this] { return Check(); },
                    .dial =
                        [&host](const v1::Endpoint& donor) {
                          return DialGrpcLane(donor, host.resources_.credentials);
                        }}),
        thread_([this] { Run(); }) {}

  ~Worker() {
    Drop();
    thread_.join();
  }

  // The queue stays short: the coordinator sends no Update before the last Measure is answered,
  // and of the Rosters that void attempts bring, only the last matters.
  void Queue(v1::DaemonCommand command) {
    const auto is_plain_roster = [](const v1::DaemonCommand& each) {
      return each.has_roster() && each.roster().writers().empty() &&
             !each.roster().members().empty() && !each.roster().has_revert();
    };
    absl::MutexLock lock(&mutex_);
    if (command.has_snapshot() && !command.snapshot().has_pin())
      return Overtake(std::move(command));
    if (command.has_park()) parked_ = command.stamp();
    if (command.has_roster()) parked_.reset();
    if (is_plain_roster(command) && !queue_.empty() && is_plain_roster(queue_.back())) {
      queue_.pop_back();
    }
    queue_.push_back(std::move(command));
  }

  // Both are for a worker that no command is sent to meanwhile.
  absl::StatusOr<v1::Stamp> Load(const std::string& file, std::function<absl::Status()> check) {
    outer_check_ = std::move(check);
    absl::StatusOr<v1::Stamp> stamp = keeper_->Load(file);
    outer_check_ = nullptr;
    absl::MutexLock lock(&mutex_);
    if (stamp.ok()) parked_ = *stamp;
    return stamp;
  }
  absl::Status Save(const std::function<absl::Status()>& check) {
    {
      const auto is_idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
        return dropped_ || (queue_.empty() && !is_busy_);
      };
      absl::MutexLock lock(&mutex_);
      while (!mutex_.AwaitWithTimeout(absl::Condition(&is_idle), Deadline::kSlice)) {
        ZEROD_RETURN_IF_ERROR(check());
      }
      if (dropped_) return absl::DataLossError("a shard was lost before it could be saved");
    }
    return keeper_->Save(check);
  }

  // The stamp at which it is parked, or will be once its queue is done.
  std::optional<v1::Stamp> parked() {
    absl::MutexLock lock(&mutex_);
    return dropped_ ? std::nullopt : parked_;
  }

  void Drop(bool with_file = false) {
    absl::MutexLock lock(&mutex_);
    dropped_ = true;
    drops_file_ |= with_file;
    if (shard_) shard_->Shut();
  }

  std::shared_ptr<Shard> shard() {
    absl::MutexLock lock(&mutex_);
    return shard_;
  }

  bool finished() const { return finished_; }

 private:
  // The update at the head of the queue may be waiting for this very command.
  void Overtake(v1::DaemonCommand command) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const uint64_t id = command.snapshot().snapshot();
    std::erase_if(queue_, [id](const v1::DaemonCommand& each) {
      return each.has_snapshot() && each.snapshot().snapshot() == id;
    });
    if (command.snapshot().has_release() && id == last_pinned_) queue_.push_front(command);
    if (shard_) shard_->Execute(std::move(*command.mutable_snapshot()));
  }

  bool HasWork() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return dropped_ || !queue_.empty(); }

  void Run() {
    bool drops_file = false;
    while (true) {
      v1::DaemonCommand command;
      {
        absl::MutexLock lock(&mutex_);
        is_busy_ = false;
        mutex_.Await(absl::Condition(this, &Worker::HasWork));
        if (dropped_) {
          shard_.reset();  // not the last reference, so nothing is waited for under the lock
          drops_file = drops_file_;
          break;
        }
        is_busy_ = true;
        command = std::move(queue_.front());
        queue_.pop_front();
        if (command.snapshot().has_pin()) last_pinned_ = command.snapshot().snapshot();
      }
      const auto began = std::chrono::steady_clock::now();
      if (!keeper_->Execute(command).ok()) Drop();
      if (command.has_update()) update_time_ = std::chrono::steady_clock::now() - began;
    }
    if (drops_file) keeper_->ForgetFile().IgnoreError();  // a stale one is dropped again
    keeper_.reset();
    finished_ = true;
  }

  v1::DaemonMessage WithUpdateTime(v1::DaemonMessage message) {
    message.mutable_measurement()->set_update_s(std::exchange(update_time_, {}).count());
    return message;
  }

  void Publish(std::shared_ptr<Shard> shard) {
    mutex_.Lock();
    shard_.swap(shard);
    mutex_.Unlock();
  }

  absl::Status Check() {
    if (outer_check_) return outer_check_();
    absl::MutexLock lock(&mutex_);
    return dropped_ ? absl::CancelledError("the job has ended") : absl::OkStatus();
  }

  std::optional<ShardKeeper> keeper_;
  std::function<absl::Status()> outer_check_;
  std::chrono::duration<double> update_time_{};  // the thread's
  absl::Mutex mutex_;
  std::deque<v1::DaemonCommand> queue_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Shard> shard_ ABSL_GUARDED_BY(mutex_);
  bool dropped_ ABSL_GUARDED_BY(mutex_) = false;
  bool drops_file_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_busy_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<v1::Stamp> parked_ ABSL_GUARDED_BY(mutex_);
  // Its Pin may still be under way, so its Release is repeated in turn.
  uint64_t last_pinned_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<bool> finished_ = false;
  std::thread thread_;
};

ShardHost::ShardHost(Resources resources, const StateDirectory* state)
    : resources_(std::move(resources)), state_(state) {}

ShardHost::~ShardHost() = default;

void ShardHost::Tell(const v1::DaemonMessage& message) {
  absl::MutexLock lock(&reply_mutex_);
  if (reply_) reply_(message);
}

void ShardHost::Execute(v1::DaemonCommand command, const Reply& reply) {
  {
    absl::MutexLock lock(&reply_mutex_);
    reply_ = reply;
  }
  absl::MutexLock lock(&mutex_);
  std::erase_if(dropped_, [](const std::unique_ptr<Worker>& worker) { return worker->finished(); });
  const std::string& job_id = command.stamp().job_id();
  auto found = workers_.find(job_id);
  if (found == workers_.end()) {
    if (!command.has_create_shard()) return;
    found = workers_.emplace(job_id, std::make_unique<Worker>(*this)).first;
  }
  if (!command.has_drop_shard()) return found->second->Queue(std::move(command));
  found->second->Drop(/*with_file=*/true);
  dropped_.push_back(std::move(found->second));
  workers_.erase(found);
}

size_t ShardHost::DropUnparked() {
  absl::MutexLock lock(&mutex_);
  const size_t before = workers_.size();
  for (auto next = workers_.begin(); next != workers_.end();) {
    const auto each = next++;
    if (each->second->parked()) continue;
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
    job.set_phase(worker->parked() ? "suspended" : "unknown");
    job.add_shards()->set_chunks(shard->store().chunks().size());
  }
  return jobs;
}

std::vector<v1::Stamp> ShardHost::Parked() {
  absl::MutexLock lock(&mutex_);
  std::vector<v1::Stamp> stamps;
  for (const auto& [job_id, worker] : workers_) {
    if (std::optional<v1::Stamp> stamp = worker->parked()) stamps.push_back(*std::move(stamp));
  }
  return stamps;
}

absl::Status ShardHost::Load(const std::function<absl::Status()>& check) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> files, state_->ShardFiles());
  for (const std::string& file : files) {
    auto worker = std::make_unique<Worker>(*this);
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
  std::vector<Worker*> workers;
  {
    absl::MutexLock lock(&mutex_);
    workers.reserve(workers_.size());
    for (const auto& [job_id, worker] : workers_) workers.push_back(worker.get());
  }
  absl::Status status;
  for (Worker* worker : workers) status.Update(worker->Save(check));
  return status;
}

std::shared_ptr<Shard> ShardHost::Find(const std::string& job_id) {
  absl::MutexLock lock(&mutex_);
  const auto found = workers_.find(job_id);
  return found == workers_.end() ? nullptr : found->second->shard();
}

}  // namespace zerod::server
