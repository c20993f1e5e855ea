#include "server/shard/command_queue.h"

#include "common/messages.h"
#include "common/protocol.h"
#include "common/status.h"
#include "server/log.h"

namespace zerod::server {
namespace {

constexpr absl::Duration kFillPause = absl::Milliseconds(100);
// A fill fails now and then, when its primary has gone on to the next stamp.
constexpr int kFailedFillsToWarn = 10;

}  // namespace

CommandQueue::CommandQueue(const Resources& resources, Shard::Tell tell)
    : tell_(std::move(tell)),
      handler_(std::in_place, resources,
               CommandHandler::Hooks{
                   .tell = [this](const v1::DaemonMessage& message) { Tell(message); },
                   .publish = [this](std::shared_ptr<Shard> shard) { Publish(std::move(shard)); },
                   .check = [this] { return Check(); },
                   .dial =
                       [&resources](const v1::Endpoint& daemon) {
                         return DialGrpcLane(daemon.address(), resources.credentials);
                       }}),
      thread_([this] { Run(); }) {}

CommandQueue::~CommandQueue() {
  Drop();
  thread_.join();
}

// The queue stays short: the coordinator sends no Update before the last Measure is answered, and
// of the Rosters that void attempts bring, only the last matters.
void CommandQueue::Add(v1::DaemonCommand command) {
  const auto is_plain_roster = [](const v1::DaemonCommand& each) {
    return each.has_roster() && !each.confirm() && each.roster().writers().empty() &&
           !each.roster().members().empty() && !each.roster().has_revert() &&
           !each.roster().has_revision();
  };
  absl::MutexLock lock(&mutex_);
  if (std::exchange(lacks_coordinator_, false)) {
    absl::MutexLock also(&loss_mutex_);
    if (loss_) tell_(*loss_);  // No coordinator may have heard of it.
  }
  if (command.has_snapshot() && !command.snapshot().has_pin())
    return ExecuteOutOfOrder(std::move(command));
  if (!command.has_snapshot()) last_queued_ = command.stamp();
  is_as_loaded_ = false;
  is_journaled_ |= command.create_shard().is_journaled();
  is_unchanged_ =
      !OutdatesSavedState(command, is_journaled_) && (is_unchanged_ || command.has_park());
  if (command.has_park()) parked_ = command.stamp();
  if (command.has_roster()) parked_.reset();
  if (command.has_roster() || command.has_park()) {
    is_being_written_ = !command.roster().writers().empty();
  }
  if (is_plain_roster(command) && !queue_.empty() && is_plain_roster(queue_.back())) {
    queue_.pop_back();
  }
  queue_.push_back(std::move(command));
}

// The update at the head of the queue may be waiting for this very command.
void CommandQueue::ExecuteOutOfOrder(v1::DaemonCommand command) {
  const uint64_t id = command.snapshot().snapshot();
  std::erase_if(queue_, [id](const v1::DaemonCommand& each) {
    return each.has_snapshot() && each.snapshot().snapshot() == id;
  });
  if (command.snapshot().has_release() && id == last_pinned_) queue_.push_front(command);
  if (shard_) shard_->Execute(std::move(*command.mutable_snapshot()));
}

void CommandQueue::OnCoordinatorLost() {
  absl::MutexLock lock(&mutex_);
  lacks_coordinator_ = true;
  record_.Interrupt();
  std::erase_if(queue_, [](const v1::DaemonCommand& each) { return each.snapshot().has_pin(); });
  if (shard_) shard_->ReleaseSnapshots();
}

void CommandQueue::Drop(bool with_file) {
  absl::MutexLock lock(&mutex_);
  dropped_ = true;
  drops_file_ |= with_file;
  if (shard_) shard_->Shut();
}

absl::StatusOr<v1::Stamp> CommandQueue::Load(const std::string& file,
                                             const std::function<absl::Status()>& check) {
  ZEROD_ASSIGN_OR_RETURN(const v1::StoredShard header, handler_->Load(file, check));
  absl::MutexLock lock(&mutex_);
  last_queued_ = header.stamp();
  if (!handler_->is_sealed()) parked_ = header.stamp();
  for (const v1::RecordCopy& part : header.records()) record_.Take(part);
  record_.Interrupt();
  is_as_loaded_ = is_unchanged_ = true;
  is_journaled_ = handler_->is_journaled();
  lacks_coordinator_ = true;
  return header.stamp();
}

bool CommandQueue::Quiesce() {
  absl::MutexLock lock(&mutex_);
  lacks_coordinator_ = true;
  return dropped_ || (queue_.empty() && !is_busy_);
}

absl::Status CommandQueue::Save(const std::function<absl::Status()>& check) {
  if (!IsRecoverable()) return absl::DataLossError("a shard was lost before it could be saved");
  mutex_.Lock();
  const std::vector<v1::RecordCopy> record = record_.Parts();
  mutex_.Unlock();
  return Annotate(handler_->Save(record, check), "job '" + handler_->job() + "'");
}

bool CommandQueue::IsRecoverable() {
  absl::MutexLock lock(&mutex_);
  return IsRecoverableLocked();
}

bool CommandQueue::IsParked() {
  absl::MutexLock lock(&mutex_);
  return !dropped_ && parked_;
}

void CommandQueue::AddStamp(v1::Hello& hello) {
  absl::MutexLock lock(&mutex_);
  if (!IsRecoverableLocked()) return;
  *(parked_ ? hello.add_parked() : hello.add_live()) = parked_.value_or(last_queued_);
  if (is_as_loaded_) hello.set_has_loaded_shards(true);
  if (is_unchanged_ && handler_->has_file()) hello.add_saved_jobs(last_queued_.job_id());
  if (auto summary = record_.Summary()) *hello.add_records() = *std::move(summary);
}

std::shared_ptr<Shard> CommandQueue::shard() {
  absl::MutexLock lock(&mutex_);
  return shard_;
}

void CommandQueue::KeepRecord(v1::RecordCopy copy) {
  absl::MutexLock lock(&mutex_);
  record_.Take(std::move(copy));
}

absl::StatusOr<v1::StoredJob> CommandQueue::Record(v1::RecordCopy::Kind kind) {
  absl::MutexLock lock(&mutex_);
  return record_.Get(kind);
}

absl::Status CommandQueue::PinWithRecord(const v1::PinShardRequest& request,
                                         v1::PinShardReply& reply) {
  absl::MutexLock lock(&mutex_);  // This keeps the thread from beginning a command.
  if (is_busy_ || !queue_.empty()) return Unavailable("its shard is changing");
  const std::optional<v1::RecordSummary> summary = record_.Summary();
  if (dropped_ || !shard_ || !summary || !summary->is_journaled()) {
    return absl::NotFoundError("it keeps no record of the job's steps");
  }
  if (is_being_written_ || IsBefore(last_queued_, summary->last_change()) ||
      last_queued_.step() != summary->stamp().step()) {
    return Refused("its shard is in the middle of a change, which only a coordinator can finish");
  }
  *reply.mutable_summary() = *summary;
  ZEROD_ASSIGN_OR_RETURN(*reply.mutable_record(), record_.Get(v1::RecordCopy::KIND_WHOLE));
  v1::Pin pin;
  pin.set_contents(request.without_frozen() ? v1::Pin::CONTENTS_STATE_WITHOUT_FROZEN
                                            : v1::Pin::CONTENTS_STATE);
  // If the job takes a step again, it has a coordinator that can save it.
  pin.set_hold_s(kMinLeaseS);
  pin.set_stall_s(kMinLeaseS);
  return shard_->snapshots().Pin(request.snapshot(), pin);
}

void CommandQueue::Run() {
  bool drops_file = false;
  for (absl::Duration until_fill = absl::InfiniteDuration();;) {
    std::optional<v1::DaemonCommand> command;
    {
      absl::MutexLock lock(&mutex_);
      is_busy_ = false;
      mutex_.AwaitWithTimeout(absl::Condition(this, &CommandQueue::HasWork), until_fill);
      if (dropped_) {
        shard_.reset();  // It is not the last reference, so nothing waits under the lock.
        drops_file = drops_file_;
        break;
      }
      until_fill = absl::InfiniteDuration();
      if (queue_.empty() && lacks_coordinator_) continue;
      is_busy_ = true;
      if (!queue_.empty()) {
        command = std::move(queue_.front());
        queue_.pop_front();
        if (command->snapshot().has_pin()) last_pinned_ = command->snapshot().snapshot();
        if (!command->has_snapshot()) attempt_ = command->stamp().attempt();
      }
    }
    absl::Duration pause;
    if (command) {
      const auto began = std::chrono::steady_clock::now();
      if (!handler_->Execute(*command).ok()) Drop();
      if (command->has_update()) update_time_ = std::chrono::steady_clock::now() - began;
    } else {
      pause = Fill();
    }
    if (handler_->WantsToFill()) until_fill = pause;
  }
  if (drops_file) handler_->ForgetFile().IgnoreError();  // A file that stays is dropped later.
  handler_.reset();
  finished_ = true;
}

absl::Duration CommandQueue::Fill() {
  const absl::Status status = handler_->Fill();
  failed_fills_ = status.ok() ? 0 : failed_fills_ + 1;
  if (failed_fills_ == kFailedFillsToWarn) {
    Log(LogLevel::kWarning, "job '", handler_->job(), "': ", status.message());
  }
  return status.ok() ? absl::ZeroDuration() : kFillPause;
}

void CommandQueue::Tell(const v1::DaemonMessage& message) {
  if (message.has_shard_lost()) {
    absl::MutexLock lock(&loss_mutex_);
    loss_ = message;
  }
  if (!message.has_measurement()) return tell_(message);
  v1::DaemonMessage timed = message;
  timed.mutable_measurement()->set_update_s(std::exchange(update_time_, {}).count());
  tell_(timed);
}

void CommandQueue::Publish(std::shared_ptr<Shard> shard) {
  mutex_.Lock();
  shard_.swap(shard);
  mutex_.Unlock();
}

absl::Status CommandQueue::Check() {
  absl::MutexLock lock(&mutex_);
  if (dropped_) return absl::CancelledError("the job has ended");
  if (lacks_coordinator_) return absl::CancelledError("the coordinator was lost");
  if (last_queued_.attempt() > attempt_) return absl::CancelledError("the attempt is over");
  return absl::OkStatus();
}

}  // namespace zerod::server
