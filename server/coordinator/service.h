// Connects the Cluster to streams, a clock, the metadata and the log.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "common/rpc/stream.h"
#include "common/ticker.h"
#include "server/coordinator/cluster.h"
#include "server/coordinator/held_outboxes.h"
#include "server/metadata/metadata.h"
#include "server/metadata/record_writer.h"

namespace zerod::server {

// It sends nothing but heartbeats before all earlier records are durable. Thread-safe. It must
// outlive the threads that run its streams' handlers.
class CoordinatorService {
 public:
  CoordinatorService(Leases leases, size_t max_jobs);
  ~CoordinatorService();

  // Makes this daemon the coordinator, and restores the recorded jobs. Before Begin and after End,
  // every call gets UNAVAILABLE. Only one thread at a time may call these two.
  absl::Status Begin(Leadership leadership);
  // Ends every stream, and forgets what has not been announced.
  void End(const absl::Status& why);
  // A leadership also ends when its records are refused.
  bool is_leader();
  void SetRegistered(std::set<std::string> daemon_ids);

  void AcceptTrainer(std::unique_ptr<rpc::Stream> stream, const Caller& caller);
  void AcceptDaemon(std::unique_ptr<rpc::Stream> stream, const Caller& caller);
  void AcceptReader(std::unique_ptr<rpc::Stream> stream, const Caller& caller);
  // Returns nothing unless this daemon is the coordinator.
  std::optional<v1::ClusterStatus> Describe(const Caller& caller);
  absl::Status DeleteJob(const v1::DeleteJobRequest& request, const Caller& caller);
  absl::StatusOr<v1::DrainReply> Drain(const v1::DrainRequest& request, const Caller& caller);
  bool IsNeeded();

 private:
  struct Peer {
    std::unique_ptr<rpc::Stream> stream;
    bool is_heard = true;  // false once the cluster has ended it
    bool is_trainer = false;
    absl::Duration patience = absl::InfiniteDuration();  // while records cannot be written
  };

  template <typename Incoming>
  void Accept(std::unique_ptr<rpc::Stream> stream, const Caller& caller,
              void (Cluster::*on_message)(PeerId, const Incoming&));
  // Each returns whether the message is for the cluster.
  bool Note(PeerId peer, const v1::TrainerMessage& message) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Note(PeerId peer, const v1::DaemonMessage& message) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Note(PeerId peer, const v1::ReaderMessage& message) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Hears(PeerId peer) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Advances the clock by one tick, and then sleeps for as long as there is nothing to time.
  void Tick();
  void Flush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Deliver(const Outbox& outbox) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SendCopy(const CopyOrder& order, bool is_draft) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Send(PeerId peer, rpc::Message bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  HeldOutboxes::Hooks HeldHooks(bool abridges);
  // Times out the peers whose answers wait for records. The Cluster believes them answered.
  void TimeOutHeldPeers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnWritten(uint64_t ticket, const absl::Status& status);
  // Waits briefly until all that has happened so far is durable.
  absl::Status AwaitRecords() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Close(const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Leases leases_;
  const size_t max_jobs_;
  absl::Mutex mutex_;
  std::optional<Cluster> cluster_ ABSL_GUARDED_BY(mutex_);
  absl::Status why_not_ ABSL_GUARDED_BY(mutex_);  // why there is no cluster
  absl::flat_hash_map<PeerId, Peer> peers_ ABSL_GUARDED_BY(mutex_);
  PeerId last_peer_ ABSL_GUARDED_BY(mutex_) = 0;
  std::unique_ptr<RecordWriter> writer_ ABSL_GUARDED_BY(mutex_);
  std::optional<HeldOutboxes> held_ ABSL_GUARDED_BY(mutex_);  // It exists while `cluster_` does.
  absl::Status unwritten_ ABSL_GUARDED_BY(mutex_);            // why the last write failed
  absl::Duration unwritten_for_ ABSL_GUARDED_BY(mutex_);
  bool is_destroyed_ ABSL_GUARDED_BY(mutex_) = false;
  Ticker ticker_;
};

}  // namespace zerod::server
