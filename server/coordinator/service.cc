#include "server/coordinator/service.h"

#include <algorithm>
#include <chrono>
#include <type_traits>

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

// They tell nothing that a record could contradict.
Outbox TakeSignsOfLife(Outbox& outbox) {
  Outbox signs;
  MoveIf(outbox.to_daemons, signs.to_daemons, [](const Command& command) {
    return command.own.has_ping() || command.own.has_welcome();
  });
  MoveIf(outbox.to_trainers, signs.to_trainers, &v1::CoordinatorMessage::has_pulse);
  MoveIf(outbox.to_readers, signs.to_readers, &v1::ReaderEvent::has_pulse);
  return signs;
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
      TimeOutHeldTrainers();
    }
    cluster_->Tick(kTick);
    Flush();
  }
  const auto has_to_tick = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return is_destroyed_ || (cluster_ && !(cluster_->IsIdle() && unwritten_.ok()));
  };
  mutex_.Await(absl::Condition(&has_to_tick));
}

absl::Status CoordinatorService::Begin(Reign reign) {
  End(Unavailable("this daemon is not the coordinator"));
  const bool is_durable = reign.metadata != nullptr;
  std::vector<v1::StoredJob> jobs;
  if (is_durable) {
    ZEROD_ASSIGN_OR_RETURN(jobs, reign.metadata->ReadJobs());
  }
  absl::MutexLock lock(&mutex_);
  cluster_.emplace(leases_, RandomId, is_durable, reign.cluster_id,
                   ClusterOptions{max_jobs_, SteadyNow, reign.election});
  cluster_->SetRegistered(std::move(reign.registered));
  for (const v1::StoredJob& job : jobs) {
    if (const absl::Status status = cluster_->Restore(job); !status.ok()) {
      cluster_.reset();
      return Annotate(status, "the record of job '" + job.name() + "'");
    }
  }
  if (is_durable) {
    writer_ = std::make_unique<RecordWriter>(
        std::move(reign.metadata), /*insists=*/reign.election != 0,
        [this](uint64_t ticket, const absl::Status& status) { OnWritten(ticket, status); });
  }
  Flush();
  return absl::OkStatus();
}

void CoordinatorService::End(const absl::Status& why) {
  std::unique_ptr<RecordWriter> writer;  // which may yet report, so it goes without the lock
  absl::MutexLock lock(&mutex_);
  Close(why);
  writer.swap(writer_);
}

void CoordinatorService::Close(const absl::Status& why) {
  why_not_ = why;
  cluster_.reset();
  held_.clear();
  unwritten_ = absl::OkStatus();
  unwritten_for_ = absl::ZeroDuration();
  for (const auto& [id, peer] : peers_) peer.stream->Finish(why);
  peers_.clear();
}

bool CoordinatorService::is_reigning() {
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
  // This bounds what is held: the peers that it has all come to wait for it.
  if (unwritten_for_ >= leases_.lease) {
    return stream->Finish(Unavailable("it cannot keep records: ", unwritten_.message()));
  }
  const PeerId peer = ++last_peer_;
  const auto hear = [this, peer, on_message](const rpc::Message& bytes) {
    Incoming message;
    const absl::Status parsed = bytes.Parse(message);
    absl::MutexLock lock(&mutex_);
    if (!Hears(peer)) return true;
    if constexpr (std::is_same_v<Incoming, v1::TrainerMessage>) {
      if (const double timeout_s = message.attach().step_timeout_s(); timeout_s > 0) {
        peers_[peer].step_timeout = absl::Seconds(timeout_s);
      }
    }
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

bool CoordinatorService::Hears(PeerId peer) const {
  const auto found = peers_.find(peer);
  return found != peers_.end() && found->second.is_heard;
}

void CoordinatorService::Flush() {
  Outbox outbox = cluster_->Flush();
  const bool has_records = writer_ && !outbox.records.empty();
  if (!has_records && held_.empty()) return Deliver(outbox);
  Outbox signs = TakeSignsOfLife(outbox);
  for (auto& [peer, message] : signs.to_trainers) {
    if (unwritten_.ok()) break;
    message.mutable_pulse()->set_waiting_for(
        absl::StrCat("the records (", unwritten_.message(), ")"));
  }
  Deliver(signs);
  if (!has_records && outbox.IsSilent()) return;
  for (const auto& [peer, why] : outbox.ended) {
    if (const auto found = peers_.find(peer); found != peers_.end()) found->second.is_heard = false;
  }
  const uint64_t ticket =
      has_records ? writer_->Submit(std::exchange(outbox.records, {})) : held_.back().ticket;
  held_.push_back({ticket, std::move(outbox)});
}

void CoordinatorService::TimeOutHeldTrainers() {
  std::vector<PeerId> late;
  for (const auto& [id, peer] : peers_) {
    if (unwritten_for_ >= peer.step_timeout) late.push_back(id);
  }
  for (const PeerId id : late) {
    const Peer peer = std::move(peers_.extract(id).mapped());
    const absl::Status why = Fail(absl::StatusCode::kDeadlineExceeded, "waited ",
                                  absl::FormatDuration(peer.step_timeout),
                                  " (step_timeout_s) for the records: ", unwritten_.message());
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
  for (; !held_.empty() && held_.front().ticket <= ticket; held_.pop_front()) {
    Deliver(held_.front().outbox);
  }
}

void CoordinatorService::Deliver(const Outbox& outbox) {
  const auto send = [this](PeerId peer, rpc::Message bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto found = peers_.find(peer);
    if (found != peers_.end()) found->second.stream->Send(std::move(bytes));
  };
  absl::flat_hash_map<const v1::DaemonCommand*, rpc::Message> shared;
  for (const auto& [peer, command] : outbox.to_daemons) {
    rpc::Message bytes(command.own);
    if (const v1::DaemonCommand* const alike = command.shared.get()) {
      bytes = shared.try_emplace(alike, *alike).first->second.MergedWith(bytes);
    }
    send(peer, std::move(bytes));
  }
  for (const auto& [peer, message] : outbox.to_trainers) send(peer, rpc::Message(message));
  for (const auto& [peers, message] : outbox.to_many_trainers) {
    const rpc::Message bytes(message);
    for (const PeerId peer : peers) send(peer, bytes.Share());
  }
  for (const auto& [peer, event] : outbox.to_readers) send(peer, rpc::Message(event));
  for (const auto& [peer, status] : outbox.ended) {
    if (const auto ended = peers_.extract(peer)) ended.mapped().stream->Finish(status);
  }
  for (const auto& [level, text] : outbox.log) WriteLog(level, text);
}

absl::Status CoordinatorService::AwaitRecords() {
  Flush();
  const uint64_t ticket = held_.empty() ? 0 : held_.back().ticket;
  const auto is_done = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return held_.empty() || held_.front().ticket > ticket;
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
  // An operator stops the daemon on this word.
  if (reply.ok() && reply->jobs().empty()) ZEROD_RETURN_IF_ERROR(AwaitRecords());
  return reply;
}

bool CoordinatorService::IsNeeded() {
  absl::MutexLock lock(&mutex_);
  return cluster_ && cluster_->IsNeeded();
}

}  // namespace zerod::server
