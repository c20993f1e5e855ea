#include "server/shard/shard_host.h"

#include <atomic>
#include <deque>
#include <thread>

#include "common/messages.h"

namespace zerod::server {

class ShardHost::Worker {
 public:
  Worker(const Resources& resources, Reply reply)
      : resources_(resources), reply_(std::move(reply)), thread_([this] { Run(); }) {}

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
    if (is_plain_roster(command) && !queue_.empty() && is_plain_roster(queue_.back())) {
      queue_.pop_back();
    }
    queue_.push_back(std::move(command));
  }

  void Drop() {
    absl::MutexLock lock(&mutex_);
    dropped_ = true;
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
    std::shared_ptr<Shard> shard;
    std::shared_ptr<Shard> successor;
    while (true) {
      v1::DaemonCommand command;
      {
        absl::MutexLock lock(&mutex_, absl::Condition(this, &Worker::HasWork));
        if (dropped_) {
          shard_.reset();  // not the last reference, so nothing is waited for under the lock
          break;
        }
        command = std::move(queue_.front());
        queue_.pop_front();
        if (command.snapshot().has_pin()) last_pinned_ = command.snapshot().snapshot();
      }
      if (command.has_create_shard()) {
        const auto created =
            Shard::Create(command.stamp(), command.create_shard(), resources_, reply_, shard.get());
        (shard ? successor : shard) = created.value_or(nullptr);
        Announce(shard, command, created.status());
      } else if (command.succession().goes_ahead() && successor) {
        const absl::Status status = successor->Inherit(*shard);
        shard = std::exchange(successor, nullptr);
        Announce(status.ok() ? shard : nullptr, command, status);
      } else if (command.has_succession()) {
        successor.reset();
      } else if (shard) {
        Apply(*shard, command);
      }
    }
    successor.reset();
    shard.reset();
    finished_ = true;
  }

  // Lanes get `shard` from now on.
  void Announce(std::shared_ptr<Shard> shard, const v1::DaemonCommand& command,
                const absl::Status& status) {
    {
      absl::MutexLock lock(&mutex_);
      shard_.swap(shard);
    }
    shard.reset();
    v1::DaemonMessage answer;
    *answer.mutable_stamp() = command.stamp();
    *answer.mutable_shard_created()->mutable_error() = ToProto(status);
    reply_(answer);
  }

  void Apply(Shard& shard, const v1::DaemonCommand& command) {
    v1::DaemonMessage answer;
    *answer.mutable_stamp() = command.stamp();
    absl::Status status;
    if (command.has_roster()) status = shard.SetRoster(command.stamp(), command.roster());
    if (command.has_update()) status = shard.Update(command.stamp(), command.update());
    if (command.has_snapshot()) shard.Execute(command.snapshot());
    if (command.has_measure()) {
      const absl::StatusOr<v1::Measurement> measured = shard.Measure(command.stamp().attempt());
      if (status = measured.status(); status.ok()) {
        *answer.mutable_measurement() = *measured;
        reply_(answer);
      }
    }
    if (status.ok()) return;
    Drop();
    *answer.mutable_shard_lost() = ToProto(status);
    reply_(answer);
  }

  const Resources& resources_;
  const Reply reply_;
  absl::Mutex mutex_;
  std::deque<v1::DaemonCommand> queue_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Shard> shard_ ABSL_GUARDED_BY(mutex_);
  bool dropped_ ABSL_GUARDED_BY(mutex_) = false;
  // Its Pin may still be under way, so its Release is repeated in turn.
  uint64_t last_pinned_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<bool> finished_ = false;
  std::thread thread_;
};

ShardHost::ShardHost(Resources resources) : resources_(std::move(resources)) {}

ShardHost::~ShardHost() = default;

void ShardHost::Execute(v1::DaemonCommand command, const Reply& reply) {
  absl::MutexLock lock(&mutex_);
  std::erase_if(dropped_, [](const std::unique_ptr<Worker>& worker) { return worker->finished(); });
  const std::string& job_id = command.stamp().job_id();
  auto found = workers_.find(job_id);
  if (found == workers_.end()) {
    if (!command.has_create_shard()) return;
    found = workers_.emplace(job_id, std::make_unique<Worker>(resources_, reply)).first;
  }
  if (!command.has_drop_shard()) return found->second->Queue(std::move(command));
  found->second->Drop();
  dropped_.push_back(std::move(found->second));
  workers_.erase(found);
}

void ShardHost::DropAll() {
  absl::MutexLock lock(&mutex_);
  for (auto& [job_id, worker] : workers_) {
    worker->Drop();
    dropped_.push_back(std::move(worker));
  }
  workers_.clear();
}

std::shared_ptr<Shard> ShardHost::Find(const std::string& job_id) {
  absl::MutexLock lock(&mutex_);
  const auto found = workers_.find(job_id);
  return found == workers_.end() ? nullptr : found->second->shard();
}

}  // namespace zerod::server
