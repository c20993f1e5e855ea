#include "server/coordinator/service.h"

#include <algorithm>
#include <chrono>

#include "common/status.h"
#include "common/text.h"

namespace zerod::server {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(100);
constexpr absl::Duration kRecordPatience = absl::Seconds(2);

absl::Duration SteadyNow() {
  return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

absl::Status NeedsAdmin(const char* what) {
  return Fail(absl::StatusCode::kPermissionDenied, "only an admin's token may ", what);
}

template <typename Message, typename Is>
void MoveIf(std::vector<std::pair<PeerId, Message>>& from,
            std::vector<std::pair<PeerId, Message>>& to, Is is) {
  const auto moved = std::ranges::stable_partition(
      from, [&](const auto& entry) { return !std::invoke(is, entry.second); });
  std::ranges::move(moved, std::back_inserter(to));
  from.erase(moved.begin(), moved.end());
}

// Removes and returns the messages that need not wait, since no record could contradict them.
Outbox TakeHeartbeats(Outbox& outbox) {
  Outbox heartbeats;
  MoveIf(outbox.to_daemons, heartbeats.to_daemons, [](const Command& command) {
    return command.own.has_ping() || command.own.has_welcome() || command.own.has_wanted_record();
  });
  MoveIf(outbox.to_trainers, heartbeats.to_trainers, &v1::CoordinatorMessage::has_heartbeat_reply);
  MoveIf(outbox.to_readers, heartbeats.to_readers, &v1::ReaderEvent::has_heartbeat_reply);
  return heartbeats;
}

}  // namespace

CoordinatorService::CoordinatorService(Leases leases, size_t max_jobs)
    : leases_(leases),
      max_jobs_(max_jobs),
      why_not_(Unavailable("this daemon is not the coordinator")),
      ticker_(kTick, [this] { Tick(); }) {}

CoordinatorService::~CoordinatorService() {
  End(absl::CancelledError());
  absl::MutexLock lock(&mutex_);
  is_destroyed_ = true;
}

void CoordinatorService::Tick() {
  absl::MutexLock lock(&mutex_);
  if (cluster_) {
    if (!unwritten_.ok()) {
      unwritten_for_ += kTick;
      TimeOutHeldPeers();
    }
    held_->Tick(kTick);
    cluster_->Tick(kTick);
    Flush();
  }
  const auto has_to_tick = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return is_destroyed_ || (cluster_ && !(cluster_->IsIdle() && held_->empty()));
  };
  mutex_.Await(absl::Condition(&has_to_tick));
}

absl::Status CoordinatorService::Begin(Leadership leadership) {
  End(Unavailable("this daemon is not the coordinator"));
  const bool is_durable = leadership.metadata != nullptr;
  StoreContents contents;
  if (is_durable) {
    ZEROD_ASSIGN_OR_RETURN(contents, leadership.metadata->Read());
  }
  absl::MutexLock lock(&mutex_);
  cluster_.emplace(leases_, RandomId, is_durable, leadership.cluster_id,
                   ClusterOptions{max_jobs_, SteadyNow, leadership.election,
                                  std::move(contents.damaged), std::move(contents.history)});
  cluster_->SetRegistered(std::move(leadership.registered));
  for (const v1::StoredJob& job : contents.jobs) cluster_->Restore(job).IgnoreError();
  const v1::ClusterStatus status = cluster_->Describe();
  for (const std::string& fault : status.record_faults()) Log(LogLevel::kError, fault);
  held_.emplace(HeldHooks(/*abridges=*/leadership.election != 0));
  if (is_durable) {
    writer_ = std::make_unique<RecordWriter>(
        std::move(leadership.metadata), /*requires_all=*/leadership.election != 0,
        [this](uint64_t ticket, const absl::Status& status) { OnWritten(ticket, status); });
  }
  Flush();
  return absl::OkStatus();
}

HeldOutboxes::Hooks CoordinatorService::HeldHooks(bool abridges) {
  HeldOutboxes::Hooks hooks;
  hooks.submit = [this](HeldOutboxes::Records records) {
    mutex_.AssertHeld();
    return writer_->Submit(std::move(records));
  };
  hooks.deliver = [this](const Outbox& outbox) {
    mutex_.AssertHeld();
    Deliver(outbox);
  };
  if (!abridges) return hooks;
  hooks.send_draft = [this](const CopyOrder& order) {
    mutex_.AssertHeld();
    SendCopy(order, /*is_draft=*/true);
  };
  return hooks;
}

void CoordinatorService::End(const absl::Status& why) {
  std::unique_ptr<RecordWriter> writer;  // It may yet report, so it dies after the unlock.
  absl::MutexLock lock(&mutex_);
  Close(why);
  writer.swap(writer_);
}

void CoordinatorService::Close(const absl::Status& why) {
  why_not_ = why;
  cluster_.reset();
  held_.reset();
  unwritten_ = absl::OkStatus();
  unwritten_for_ = absl::ZeroDuration();
  for (const auto& [id, peer] : peers_) peer.stream->Finish(why);
  peers_.clear();
}

bool CoordinatorService::is_leader() {
  absl::MutexLock lock(&mutex_);
  return cluster_.has_value();
}

void CoordinatorService::SetRegistered(std::set<std::string> daemon_ids) {
  absl::MutexLock lock(&mutex_);
  if (cluster_) cluster_->SetRegistered(std::move(daemon_ids));
}

void CoordinatorService::AcceptTrainer(std::unique_ptr<rpc::Stream> stream, const Caller& caller) {
  Accept(std::move(stream), caller, &Cluster::OnTrainer);
}

void CoordinatorService::AcceptDaemon(std::unique_ptr<rpc::Stream> stream, const Caller& caller) {
  if (!caller.is_admin) return stream->Finish(NeedsAdmin("join a daemon"));
  Accept(std::move(stream), caller, &Cluster::OnDaemon);
}

void CoordinatorService::AcceptReader(std::unique_ptr<rpc::Stream> stream, const Caller& caller) {
  Accept(std::move(stream), caller, &Cluster::OnReader);
}

template <typename Incoming>
void CoordinatorService::Accept(std::unique_ptr<rpc::Stream> stream, const Caller& caller,
                                void (Cluster::*on_message)(PeerId, const Incoming&)) {
  absl::MutexLock lock(&mutex_);
  if (!cluster_) return stream->Finish(why_not_);
  // Refusing new peers bounds the held outboxes, since all present peers end up waiting.
  if (unwritten_for_ >= leases_.lease) {
    return stream->Finish(Unavailable("it cannot keep records: ", unwritten_.message()));
  }
  const PeerId peer = ++last_peer_;
  const auto hear = [this, peer, on_message](const rpc::Message& bytes) {
    Incoming message;
    const absl::Status parsed = bytes.Parse(message);
    absl::MutexLock lock(&mutex_);
    if (!Hears(peer) || (parsed.ok() && !Note(peer, message))) return true;
    parsed.ok() ? (*cluster_.*on_message)(peer, message) : cluster_->Lose(peer, parsed);
    Flush();
    return true;
  };
  const auto end = [this, peer](const absl::Status&) {
    absl::MutexLock lock(&mutex_);
    if (!Hears(peer)) return;
    cluster_->Lose(peer, Unavailable("its connection closed"));
    Flush();
  };
  stream->Start({.on_message = hear, .on_end = end});
  peers_[peer] = {std::move(stream)};
  cluster_->OnOpened(peer, caller);
}

bool CoordinatorService::Note(PeerId peer, const v1::TrainerMessage& message) {
  if (const double timeout_s = message.attach().step_timeout_s(); timeout_s > 0) {
    peers_[peer].is_trainer = true;
    peers_[peer].patience = absl::Seconds(timeout_s);
  }
  return true;
}

bool CoordinatorService::Note(PeerId peer, const v1::DaemonMessage& message) {
  if (message.has_draft_kept()) held_->OnDraftKept(peer, message.stamp());
  return !message.has_draft_kept();
}

// A client that saves from outside the job can read from the daemons instead, so it waits briefly.
bool CoordinatorService::Note(PeerId peer, const v1::ReaderMessage& message) {
  if (message.open().has_save() && message.open().save().member_id() == 0) {
    peers_[peer].patience = unwritten_.ok() ? leases_.lease : kRecordPatience;
  }
  return true;
}

bool CoordinatorService::Hears(PeerId peer) const {
  const auto found = peers_.find(peer);
  return found != peers_.end() && found->second.is_heard;
}

void CoordinatorService::Flush() {
  Outbox outbox = cluster_->Flush();
  if (!writer_) {
    outbox.records.clear();
    outbox.copies.clear();
  }
  const bool has_records = !outbox.records.empty();
  if (!has_records && outbox.copies.empty() && held_->empty()) return Deliver(outbox);
  Outbox heartbeats = TakeHeartbeats(outbox);
  for (auto& [peer, message] : heartbeats.to_trainers) {
    if (unwritten_.ok()) break;
    message.mutable_heartbeat_reply()->set_waiting_for(
        absl::StrCat("the records (", unwritten_.message(), ")"));
  }
  Deliver(heartbeats);
  if (!has_records && outbox.IsSilent()) return;
  for (const auto& [peer, why] : outbox.ended) {
    if (const auto found = peers_.find(peer); found != peers_.end()) found->second.is_heard = false;
  }
  held_->Add(std::move(outbox));
}

void CoordinatorService::TimeOutHeldPeers() {
  std::vector<PeerId> late;
  for (const auto& [id, peer] : peers_) {
    if (unwritten_for_ >= peer.patience) late.push_back(id);
  }
  for (const PeerId id : late) {
    const Peer peer = std::move(peers_.extract(id).mapped());
    const absl::Status why = peer.is_trainer
                                 ? Fail(absl::StatusCode::kDeadlineExceeded, "waited ",
                                        absl::FormatDuration(peer.patience),
                                        " (step_timeout_s) for the records: ", unwritten_.message())
                                 : Unavailable("it cannot keep records: ", unwritten_.message());
    peer.stream->Finish(why);
    if (!peer.is_heard) continue;
    cluster_->Lose(id, why);
    Flush();
  }
}

void CoordinatorService::OnWritten(uint64_t ticket, const absl::Status& status) {
  absl::MutexLock lock(&mutex_);
  if (!cluster_) return;
  if (absl::IsAborted(status)) return Close(Unavailable(status.message()));
  if (std::exchange(unwritten_, status).ok() && !status.ok()) {
    Log(LogLevel::kWarning, "steps wait for the records: ", status.message());
  }
  if (!status.ok()) return;
  unwritten_for_ = absl::ZeroDuration();
  held_->OnWritten(ticket);
}

void CoordinatorService::Send(PeerId peer, rpc::Message bytes) {
  const auto found = peers_.find(peer);
  if (found != peers_.end()) found->second.stream->Send(std::move(bytes));
}

void CoordinatorService::SendCopy(const CopyOrder& order, bool is_draft) {
  v1::DaemonCommand command;
  *command.mutable_record() = CopyOf(order.record, is_draft);
  *command.mutable_record()->mutable_summary()->mutable_origin() = writer_->origin();
  const rpc::Message bytes(command);
  for (const PeerId daemon : order.daemons) Send(daemon, bytes.ShallowCopy());
}

void CoordinatorService::Deliver(const Outbox& outbox) {
  for (const CopyOrder& order : outbox.copies) SendCopy(order, /*is_draft=*/false);
  absl::flat_hash_map<const v1::DaemonCommand*, rpc::Message> shared;
  for (const auto& [peer, command] : outbox.to_daemons) {
    rpc::Message bytes(command.own);
    if (const v1::DaemonCommand* const alike = command.shared.get()) {
      bytes = shared.try_emplace(alike, *alike).first->second.MergedWith(bytes);
    }
    Send(peer, std::move(bytes));
  }
  for (const auto& [peer, message] : outbox.to_trainers) Send(peer, rpc::Message(message));
  for (const auto& [peers, message] : outbox.to_many_trainers) {
    const rpc::Message bytes(message);
    for (const PeerId peer : peers) Send(peer, bytes.ShallowCopy());
  }
  for (const auto& [peer, event] : outbox.to_readers) Send(peer, rpc::Message(event));
  for (const auto& [peer, status] : outbox.ended) {
    if (const auto ended = peers_.extract(peer)) ended.mapped().stream->Finish(status);
  }
  for (const auto& [level, text] : outbox.log) WriteLog(level, text);
}

absl::Status CoordinatorService::AwaitRecords() {
  Flush();
  const uint64_t added = held_->added();
  const auto is_done = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !held_ || held_->delivered() >= added;
  };
  if (mutex_.AwaitWithTimeout(absl::Condition(&is_done), kRecordPatience)) {
    return cluster_ ? absl::OkStatus() : why_not_;
  }
  return Unavailable("it is not on record yet, and may still take effect",
                     unwritten_.ok() ? "" : ": ", unwritten_.message());
}

std::optional<v1::ClusterStatus> CoordinatorService::Describe(const Caller& caller) {
  absl::MutexLock lock(&mutex_);
  if (!cluster_) return std::nullopt;
  v1::ClusterStatus status = cluster_->Describe(caller);
  status.set_trouble(std::string(unwritten_.message()));
  if (!writer_ || !caller.is_admin) return status;
  for (const std::string& fault : writer_->Faults()) status.add_record_faults(Printable(fault));
  return status;
}

absl::Status CoordinatorService::DeleteJob(const v1::DeleteJobRequest& request,
                                           const Caller& caller) {
  absl::MutexLock lock(&mutex_);
  if (!cluster_) return why_not_;
  ZEROD_RETURN_IF_ERROR(cluster_->DeleteJob(request, caller));
  return AwaitRecords();
}

absl::StatusOr<v1::DrainReply> CoordinatorService::Drain(const v1::DrainRequest& request,
                                                         const Caller& caller) {
  if (!caller.is_admin) return NeedsAdmin("drain a daemon");
  absl::MutexLock lock(&mutex_);
  if (!cluster_) return why_not_;
  absl::StatusOr<v1::DrainReply> reply = cluster_->Drain(request);
  Flush();
  // An operator stops the daemon after this reply, so the move must be durable first.
  if (reply.ok() && reply->jobs().empty()) ZEROD_RETURN_IF_ERROR(AwaitRecords());
  return reply;
}

bool CoordinatorService::IsNeeded() {
  absl::MutexLock lock(&mutex_);
  return cluster_ && cluster_->IsNeeded();
}

}  // namespace zerod::server
