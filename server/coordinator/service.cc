#include "server/coordinator/service.h"

#include "common/status.h"
#include "common/text.h"

namespace zerod::server {

constexpr absl::Duration kTick = absl::Milliseconds(100);

CoordinatorService::CoordinatorService(Leases leases)
    : cluster_(leases, RandomId), ticker_(kTick, [this] {
        absl::MutexLock lock(&mutex_);
        if (!stopped_.ok()) return;
        cluster_.Tick(kTick);
        Flush();
      }) {}

void CoordinatorService::AcceptTrainer(std::unique_ptr<rpc::Stream> stream) {
  Accept(std::move(stream), &Cluster::OnTrainer);
}

void CoordinatorService::AcceptDaemon(std::unique_ptr<rpc::Stream> stream) {
  Accept(std::move(stream), &Cluster::OnDaemon);
}

void CoordinatorService::AcceptReader(std::unique_ptr<rpc::Stream> stream) {
  Accept(std::move(stream), &Cluster::OnReader);
}

template <typename Incoming>
void CoordinatorService::Accept(std::unique_ptr<rpc::Stream> stream,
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
  cluster_.OnOpened(peer);
}

void CoordinatorService::Flush() {
  const Outbox outbox = cluster_.Flush();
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

v1::ClusterStatus CoordinatorService::Describe() {
  absl::MutexLock lock(&mutex_);
  return cluster_.Describe();
}

absl::Status CoordinatorService::DeleteJob(const v1::DeleteJobRequest& request) {
  absl::MutexLock lock(&mutex_);
  absl::Status status = cluster_.DeleteJob(request);
  Flush();
  return status;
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
