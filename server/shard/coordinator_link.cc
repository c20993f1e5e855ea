#include "server/shard/coordinator_link.h"

#include "common/deadline.h"
#include "common/rpc/methods.h"
#include "common/rpc/unary.h"
#include "server/log.h"

namespace zerod::server {
namespace {

constexpr size_t kReadAhead = 16;
constexpr absl::Duration kWelcomeTimeout = absl::Seconds(5);
constexpr absl::Duration kRejoinPause = absl::Milliseconds(500);

v1::DaemonMessage Usage(uint64_t used_bytes) {
  v1::DaemonMessage message;
  message.mutable_usage()->set_memory_used_bytes(used_bytes);
  return message;
}

rpc::Message Stopping() {
  v1::DaemonMessage message;
  message.set_stopping(true);
  return rpc::Message(message);
}

}  // namespace

absl::Status CoordinatorLink::Start(const std::string& addresses, const Credentials& credentials,
                                    const v1::Hello& hello, absl::Duration patience,
                                    const std::function<absl::Status()>& check) {
  addresses_ = addresses;
  credentials_ = credentials;
  hello_ = hello;
  ZEROD_RETURN_IF_ERROR(Join(patience, check));
  thread_ = std::thread([this] {
    Run();
    ended_.Notify();
  });
  return absl::OkStatus();
}

void CoordinatorLink::BeginStop() {
  if (!stop_.HasBeenNotified()) stop_.Notify();
}

absl::Status CoordinatorLink::Depart(absl::Duration timeout) {
  BeginStop();
  {
    absl::MutexLock lock(&mutex_);
    is_departing_ = true;
    mailbox_->stream().Send(Stopping());
  }
  ended_.WaitForNotificationWithTimeout(timeout);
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

absl::Status CoordinatorLink::Join(absl::Duration patience,
                                   const std::function<absl::Status()>& check) {
  ZEROD_ASSIGN_OR_RETURN(const Address address,
                         hello_.endpoint().is_coordinator()
                             ? Address::Parse(addresses_)
                             : rpc::LocateCoordinator(addresses_, patience, check, credentials_));
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<rpc::Stream> stream,
                         rpc::Dial(address, rpc::kJoin, credentials_));
  auto mailbox = std::make_shared<rpc::Mailbox>(std::move(stream), kReadAhead);
  v1::DaemonMessage greeting;
  *greeting.mutable_hello() = hello_;
  for (v1::Stamp& stamp : shards_.Parked())
    *greeting.mutable_hello()->add_parked() = std::move(stamp);
  mailbox->stream().Send(rpc::Message(greeting));
  Deadline deadline(kWelcomeTimeout, check);
  ZEROD_ASSIGN_OR_RETURN(const rpc::Message answer, mailbox->Receive(deadline));
  v1::DaemonCommand command;
  ZEROD_RETURN_IF_ERROR(answer.Parse(command));
  if (!command.has_welcome()) return Invalid("the coordinator did not answer with Welcome");
  absl::MutexLock lock(&mutex_);
  if (stop_.HasBeenNotified() && !is_departing_) return absl::CancelledError("stopping");
  if (is_departing_) mailbox->stream().Send(Stopping());
  mailbox_ = std::move(mailbox);
  coordinator_address_ = address.ToString();
  is_joined_ = true;
  return absl::OkStatus();
}

absl::Status CoordinatorLink::Follow() {
  std::shared_ptr<rpc::Mailbox> mailbox;
  {
    absl::MutexLock lock(&mutex_);
    mailbox = mailbox_;
  }
  const ShardHost::Reply reply = [mailbox](const v1::DaemonMessage& message) {
    mailbox->stream().Send(rpc::Message(message));
  };
  budget_.Watch([reply](uint64_t used_bytes) { reply(Usage(used_bytes)); });
  while (true) {
    // An idle cluster is silent; the connection's keepalive notices a vanished coordinator.
    ZEROD_ASSIGN_OR_RETURN(const std::optional<rpc::Message> message,
                           mailbox->Receive(absl::InfiniteDuration()));
    v1::DaemonCommand command;
    ZEROD_RETURN_IF_ERROR(message->Parse(command));
    if (command.create_shard().has_donors()) {
      for (v1::Endpoint& donor :
           *command.mutable_create_shard()->mutable_donors()->mutable_daemons()) {
        if (donor.is_coordinator()) donor.set_address(coordinator_address());
      }
    }
    if (command.has_ping()) {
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
    const size_t dropped = shards_.DropUnparked();
    {
      absl::MutexLock lock(&mutex_);
      mailbox_->Close();
    }
    if (stop_.HasBeenNotified()) return void(dropped_at_end_ = dropped);
    Log(LogLevel::kWarning, "lost the coordinator (", loss.message(),
        dropped > 0 ? ") and its jobs" : ")", "; waiting for ", addresses_);
    for (absl::Status joined = loss; !joined.ok();) {
      if (stop_.WaitForNotificationWithTimeout(kRejoinPause)) return;
      const absl::Status before = std::exchange(joined, Join(absl::ZeroDuration(), stopping));
      const bool may_pass = absl::IsUnavailable(joined) || absl::IsCancelled(joined) ||
                            absl::IsDeadlineExceeded(joined);
      if (!joined.ok() && !may_pass && joined != before) {
        Log(LogLevel::kError, "cannot join: ", joined.message());
      }
    }
    Log(LogLevel::kInfo, "joined ", coordinator_address(), " again");
  }
}

}  // namespace zerod::server
