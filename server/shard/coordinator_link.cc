#include "server/shard/coordinator_link.h"

#include "absl/time/clock.h"
#include "common/deadline.h"
#include "common/rpc/methods.h"
#include "server/log.h"

namespace zerod::server {
namespace {

constexpr size_t kReadAhead = 16;
constexpr absl::Duration kWelcomeTimeout = absl::Seconds(5);
constexpr absl::Duration kFirstRejoinPause = absl::Milliseconds(50);
constexpr absl::Duration kLongestRejoinPause = absl::Milliseconds(500);

bool IsTransient(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
}

v1::DaemonMessage Usage(uint64_t used_bytes, const Gpus& gpus) {
  v1::DaemonMessage message;
  for (const uint32_t gpu : gpus.Failed()) message.mutable_usage()->add_failed_gpus(gpu);
  message.mutable_usage()->set_memory_used_bytes(used_bytes);
  return message;
}

// Returns the placement whose daemons the shard may call for this command, or null.
v1::Placement* PlacementToDial(v1::DaemonCommand& command) {
  if (command.has_assign_roles()) return command.mutable_assign_roles()->mutable_placement();
  if (!command.has_create_shard()) return nullptr;
  v1::CreateShard& create = *command.mutable_create_shard();
  if (create.placement().replicas() > 1) return create.mutable_placement();
  return create.has_donors() ? create.mutable_donors() : nullptr;
}

rpc::Message Stopping(absl::Duration patience = absl::ZeroDuration()) {
  v1::DaemonMessage message;
  message.set_stopping(true);
  message.set_patience_s(absl::ToDoubleSeconds(patience));
  return rpc::Message(message);
}

}  // namespace

absl::Status CoordinatorLink::Start(Find find, std::string sought, const v1::Hello& hello,
                                    absl::Duration patience, const Check& check) {
  find_ = std::move(find);
  sought_ = std::move(sought);
  hello_ = hello;
  // The coordinator that is found may have been lost, or be about to step down.
  const absl::Time give_up = absl::Now() + patience;
  for (absl::Status joined; !(joined = Join(give_up - absl::Now(), check)).ok();) {
    if (!IsTransient(joined) || absl::Now() >= give_up) return joined;
    ZEROD_RETURN_IF_ERROR(check());
    absl::SleepFor(kFirstRejoinPause);
  }
  thread_ = std::thread([this] {
    Run();
    ended_.Notify();
  });
  return absl::OkStatus();
}

void CoordinatorLink::OnElection(uint64_t election) {
  absl::MutexLock lock(&mutex_);
  latest_election_ = election;
  if (mailbox_ && joined_election_ < election) mailbox_->Close();
}

void CoordinatorLink::BeginStop() {
  if (!stop_.HasBeenNotified()) stop_.Notify();
}

absl::Status CoordinatorLink::Depart(absl::Duration step_patience,
                                     const std::function<bool()>& is_patient) {
  BeginStop();
  {
    absl::MutexLock lock(&mutex_);
    is_departing_ = true;
    mailbox_->stream().Send(Stopping(step_patience));
  }
  while (!ended_.WaitForNotificationWithTimeout(Deadline::kSlice) && is_patient()) {
  }
  Stop();
  if (dropped_at_end_ == 0) return absl::OkStatus();
  return Unavailable("the coordinator did not suspend ", dropped_at_end_, " of its jobs in time");
}

void CoordinatorLink::Stop() {
  if (!thread_.joinable()) return;
  BeginStop();
  {
    absl::MutexLock lock(&mutex_);
    is_departing_ = false;
    if (mailbox_) mailbox_->Close();
  }
  thread_.join();
}

std::string CoordinatorLink::coordinator_address() {
  absl::MutexLock lock(&mutex_);
  return coordinator_address_;
}

absl::Status CoordinatorLink::Join(absl::Duration patience, const Check& check) {
  ZEROD_ASSIGN_OR_RETURN(const Target target, find_(patience, check));
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<rpc::Stream> stream,
                         rpc::Dial(target.address, rpc::kJoin, target.credentials));
  auto mailbox = std::make_shared<rpc::Mailbox>(std::move(stream), kReadAhead);
  v1::DaemonMessage greeting;
  v1::Hello& hello = *greeting.mutable_hello() = hello_;
  hello.set_election(target.election);
  hello.set_is_elected(target.is_elected);
  hello.set_is_draining(is_draining_);
  for (const uint32_t gpu : gpus_.Failed()) hello.add_failed_gpus(gpu);
  shards_.AddStamps(hello);
  const auto check_election = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return latest_election_ > target.election ? Unavailable("there has been another election")
                                              : absl::OkStatus();
  };
  const auto go_on = [&] {
    ZEROD_RETURN_IF_ERROR(check());
    absl::MutexLock lock(&mutex_);
    return check_election();
  };
  v1::DaemonCommand command;
  // The coordinator may first ask for each record, and for each draft.
  for (int round = 0; round <= 2 * hello.records_size(); ++round) {
    mailbox->stream().Send(rpc::Message(greeting));
    Deadline deadline(kWelcomeTimeout, go_on);
    ZEROD_ASSIGN_OR_RETURN(const rpc::Message answer, mailbox->Receive(deadline));
    ZEROD_RETURN_IF_ERROR(answer.Parse(command));
    if (!command.has_wanted_record()) break;
    ZEROD_ASSIGN_OR_RETURN(const v1::StoredJob record,
                           shards_.Record(command.stamp().job_id(), command.wanted_record()));
    hello.set_record(record.SerializeAsString());
  }
  if (!command.has_welcome()) return Invalid("the coordinator did not answer with Welcome");
  absl::MutexLock lock(&mutex_);
  if (stop_.HasBeenNotified() && !is_departing_) return absl::CancelledError("stopping");
  ZEROD_RETURN_IF_ERROR(check_election());
  if (is_departing_) mailbox->stream().Send(Stopping());
  mailbox_ = std::move(mailbox);
  coordinator_address_ = target.address.ToString();
  joined_election_ = target.election;
  is_joined_ = true;
  return absl::OkStatus();
}

absl::Status CoordinatorLink::Follow() {
  std::shared_ptr<rpc::Mailbox> mailbox;
  {
    absl::MutexLock lock(&mutex_);
    mailbox = mailbox_;
  }
  const Shard::Tell reply = [mailbox, &budget = budget_](const v1::DaemonMessage& message) {
    // The usage names failed GPUs. It goes first, so that the job's rollback avoids them.
    if (message.has_shard_lost() || message.shard_created().error().code() != 0) budget.Report();
    mailbox->stream().Send(rpc::Message(message));
  };
  budget_.Watch([reply, &gpus = gpus_](uint64_t used_bytes) { reply(Usage(used_bytes, gpus)); });
  while (true) {
    // An idle cluster is silent; the connection's keepalive notices a vanished coordinator.
    ZEROD_ASSIGN_OR_RETURN(const std::optional<rpc::Message> message,
                           mailbox->Receive(absl::InfiniteDuration()));
    v1::DaemonCommand command;
    ZEROD_RETURN_IF_ERROR(message->Parse(command));
    // The coordinator's advertised address may be unreachable, but the one used to join works.
    if (v1::Placement* const placement = PlacementToDial(command)) {
      for (v1::Endpoint& daemon : *placement->mutable_daemons()) {
        if (daemon.is_coordinator()) daemon.set_address(coordinator_address());
      }
    }
    if (command.has_ping()) {
      if (command.ping().has_is_draining()) is_draining_ = command.ping().is_draining();
      if (command.ping().awaits_step()) awaits_step_ = true;
      budget_.Report();
    } else {
      shards_.Execute(std::move(command), reply);
    }
  }
}

void CoordinatorLink::Run() {
  const auto stopping = [this] {
    return stop_.HasBeenNotified() ? absl::CancelledError("stopping") : absl::OkStatus();
  };
  while (true) {
    const absl::Status loss = Follow();
    is_joined_ = false;
    budget_.Watch(nullptr);
    const size_t dropped = shards_.OnCoordinatorLost();
    mutex_.Lock();
    mailbox_->Close();
    const bool had_election = joined_election_ != 0;
    mutex_.Unlock();
    if (stop_.HasBeenNotified()) return void(dropped_at_end_ = dropped);
    Log(LogLevel::kWarning, "lost the coordinator (", loss.message(),
        dropped > 0 ? ") and its jobs" : ")", "; waiting for ", sought_);
    absl::Duration pause = kFirstRejoinPause;
    for (absl::Status joined = loss; !joined.ok();) {
      if (stop_.WaitForNotificationWithTimeout(pause)) return;
      const absl::Status before = std::exchange(joined, Join(absl::ZeroDuration(), stopping));
      // Trying an elected coordinator costs little, and trainers wait until a try succeeds.
      const bool hurries = IsTransient(joined) && had_election;
      pause = std::min(2 * pause, hurries ? 2 * kFirstRejoinPause : kLongestRejoinPause);
      if (!joined.ok() && !IsTransient(joined) && !absl::IsCancelled(joined) && joined != before) {
        Log(LogLevel::kError, "cannot join: ", joined.message());
      }
    }
    Log(LogLevel::kInfo, "joined ", coordinator_address(), " again");
  }
}

}  // namespace zerod::server
