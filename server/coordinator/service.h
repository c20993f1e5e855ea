// Connects the Cluster to streams, a clock, the state directory and the log.
#pragma once

#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "common/rpc/stream.h"
#include "common/ticker.h"
#include "server/coordinator/cluster.h"
#include "server/state/state_directory.h"

namespace zerod::server {

// Thread-safe. It must outlive the threads that run its streams' handlers.
class CoordinatorService {
 public:
  // `state` may be null, and otherwise outlives it.
  CoordinatorService(Leases leases, const StateDirectory* state, const std::string& daemon_id,
                     size_t max_jobs);

  // Takes up the jobs that `state` has records of.
  absl::Status Restore();

  void AcceptTrainer(std::unique_ptr<rpc::Stream> stream, const Caller& caller);
  void AcceptDaemon(std::unique_ptr<rpc::Stream> stream, const Caller& caller);
  void AcceptReader(std::unique_ptr<rpc::Stream> stream, const Caller& caller);
  v1::ClusterStatus Describe(const Caller& caller);
  absl::Status DeleteJob(const v1::DeleteJobRequest& request, const Caller& caller);
  absl::StatusOr<v1::DrainReply> Drain(const v1::DrainRequest& request, const Caller& caller);
  bool IsNeeded();

  // Ends every stream, now and from now on.
  void Stop();

 private:
  template <typename Incoming>
  void Accept(std::unique_ptr<rpc::Stream> stream, const Caller& caller,
              void (Cluster::*on_message)(PeerId, const Incoming&));
  void Flush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const StateDirectory* const state_;
  absl::Mutex mutex_;
  Cluster cluster_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<PeerId, std::unique_ptr<rpc::Stream>> streams_ ABSL_GUARDED_BY(mutex_);
  PeerId last_peer_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status stopped_ ABSL_GUARDED_BY(mutex_);
  Ticker ticker_;
};

}  // namespace zerod::server
