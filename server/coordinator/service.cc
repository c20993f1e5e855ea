#include "server/coordinator/service.h"

#include <chrono>

#include "common/status.h"
#include "common/text.h"

namespace zerod::server {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(100);

absl::Duration SteadyNow() {
  return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

absl::Status NeedsAdmin(const char* what) {
  return Fail(absl::StatusCode::kPermissionDenied, "only an admin's token may ", what);
}

}  // namespace

CoordinatorService::CoordinatorService(Leases leases, const StateDirectory* state,
                                       const std::string& daemon_id, size_t max_jobs)
    : state_(state),
      cluster_(leases, RandomId, state != nullptr, daemon_id.substr(0, 8), {max_jobs, SteadyNow}),
      ticker_(kTick, [this] {
        absl::MutexLock lock(&mutex_);
        if (!stopped_.ok()) return;
        cluster_.Tick(kTick);
        Flush();
      }) {}

absl::Status CoordinatorService::Restore() {
  if (state_ == nullptr) return absl::OkStatus();
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::StoredJob> jobs, state_->ReadJobs());
  absl::MutexLock lock(&mutex_);
  for (const v1::StoredJob& job : jobs) {
    ZEROD_RETURN_IF_ERROR(
        Annotate(cluster_.Restore(job), "the record of job '" + job.name() + "'"));
  }
  Flush();
  return absl::OkStatus();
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
  if (!stopped_.ok()) return stream->Finish(stopped_);
  const PeerId peer = ++last_peer_;
  const auto hear = [this, peer, on_message](const rpc::Message& bytes) {
    Incoming message;
    const absl::Status parsed = bytes.Parse(message);
    absl::MutexLock lock(&mutex_);
    if (!streams_.contains(peer)) return true;
    parsed.ok() ? (cluster_.*on_message)(peer, message) : cluster_.Lose(peer, parsed);
    Flush();
    return true;
  };
  const auto end = [this, peer](const absl::Status&) {
    absl::MutexLock lock(&mutex_);
    if (!streams_.contains(peer)) return;
    cluster_.Lose(peer, Unavailable("its connection closed"));
    Flush();
  };
  stream->Start({.on_message = hear, .on_end = end});
  streams_[peer] = std::move(stream);
  cluster_.OnOpened(peer, caller);
}

void CoordinatorService::Flush() {
  const Outbox outbox = cluster_.Flush();
  // An outdated record matches no shard, so at worst a restart goes back to an older checkpoint.
  for (const auto& [name, record] : outbox.records) {
    if (state_ == nullptr) break;
    const absl::Status status = record ? state_->WriteJob(*record) : state_->RemoveJob(name);
    if (!status.ok()) Log(LogLevel::kError, "job '", name, "': ", status.message());
  }
  const auto send = [this](const auto& messages) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (const auto& [peer, message] : messages) {
      if (const auto found = streams_.find(peer); found != streams_.end()) {
        found->second->Send(rpc::Message(message));
      }
    }
  };
  send(outbox.to_daemons);
  send(outbox.to_trainers);
  for (const auto& [peers, message] : outbox.to_many_trainers) {
    const rpc::Message bytes(message);
    for (PeerId peer : peers) {
      if (const auto stream = streams_.find(peer); stream != streams_.end())
        stream->second->Send(bytes.Share());
    }
  }
  send(outbox.to_readers);
  for (const auto& [peer, status] : outbox.ended) {
    if (const auto stream = streams_.extract(peer)) stream.mapped()->Finish(status);
  }
  for (const auto& [level, text] : outbox.log) WriteLog(level, text);
}

v1::ClusterStatus CoordinatorService::Describe(const Caller& caller) {
  absl::MutexLock lock(&mutex_);
  return cluster_.Describe(caller);
}

absl::Status CoordinatorService::DeleteJob(const v1::DeleteJobRequest& request,
                                           const Caller& caller) {
  absl::MutexLock lock(&mutex_);
  absl::Status status = cluster_.DeleteJob(request, caller);
  Flush();
  return status;
}

absl::StatusOr<v1::DrainReply> CoordinatorService::Drain(const v1::DrainRequest& request,
                                                         const Caller& caller) {
  if (!caller.is_admin) return NeedsAdmin("drain a daemon");
  absl::MutexLock lock(&mutex_);
  absl::StatusOr<v1::DrainReply> reply = cluster_.Drain(request);
  Flush();
  return reply;
}

bool CoordinatorService::IsNeeded() {
  absl::MutexLock lock(&mutex_);
  return cluster_.IsNeeded();
}

void CoordinatorService::Stop() {
  absl::MutexLock lock(&mutex_);
  stopped_ = Unavailable("it was shut down");
  for (const auto& [peer, stream] : streams_) stream->Finish(stopped_);
  streams_.clear();
}

}  // namespace zerod::server
