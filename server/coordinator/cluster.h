// The coordinator as a state machine: it routes each stream's messages to a job, or to the daemons.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/protocol.h"
#include "common/security/tokens.h"
#include "server/coordinator/daemon_set.h"
#include "server/coordinator/job_table.h"
#include "server/coordinator/outbox.h"
#include "server/coordinator/takeover.h"

namespace zerod::server {

struct ClusterOptions {
  size_t max_jobs = kDefaultMaxJobs;
  // Returns the time since any fixed moment. Only the status depends on it.
  std::function<absl::Duration()> now = absl::ZeroDuration;
  // The etcd election that this coordinator has won, or 0. With etcd, every job is journaled.
  uint64_t election = 0;
  // These two come from StoreContents.
  std::vector<DamagedRecord> damaged = {};
  std::optional<StoreHistory> history = {};
};

// Not thread-safe. Call Flush after each event.
class Cluster {
 public:
  // `new_id` makes the ids of jobs and saves. `is_durable` says whether records are stored. Jobs'
  // ids begin with `id`, so that this cluster's saved shards differ from another cluster's.
  Cluster(Leases leases, NewId new_id, bool is_durable = false, std::string id = "",
          ClusterOptions options = {});

  // Restores a job from an earlier coordinator's record, before any stream has begun. After an
  // error that record counts as damaged, and the cluster can still be used.
  absl::Status Restore(const v1::StoredJob& stored) { return takeover_.Restore(stored); }

  // Sets the ids of the daemons that etcd knows to be running.
  void SetRegistered(std::set<std::string> daemon_ids) {
    takeover_.SetRegistered(std::move(daemon_ids));
  }

  // A stream has begun. Its first message must come within the lease.
  void OnOpened(PeerId peer, const Caller& caller = {});
  void OnTrainer(PeerId peer, const v1::TrainerMessage& message);
  void OnDaemon(PeerId peer, const v1::DaemonMessage& message);
  void OnReader(PeerId peer, const v1::ReaderMessage& message);
  // Drops a peer whose stream has closed, or cannot be understood.
  void Lose(PeerId peer, const absl::Status& why);
  void Tick(absl::Duration elapsed);
  absl::Status DeleteJob(const v1::DeleteJobRequest& request, const Caller& caller = {});
  absl::StatusOr<v1::DrainReply> Drain(const v1::DrainRequest& request);

  Outbox Flush();

  v1::ClusterStatus Describe(const Caller& caller = {}) const;
  // Whether a trainer is alive, or a save under way.
  bool IsNeeded() const;
  // Whether Tick could change nothing.
  bool IsIdle() const {
    return unidentified_.empty() && jobs_.size() == 0 && !takeover_.is_recent();
  }

 private:
  // A stream whose first message has not come yet.
  struct Unidentified {
    Caller caller;
    absl::Duration silent;
  };

  absl::Status Attach(PeerId peer, const v1::Attach& attach);
  absl::StatusOr<Job*> CreateJob(const v1::Attach& attach, const Caller& caller);
  absl::Status OpenRead(PeerId peer, const v1::OpenRead& open);
  absl::Status Join(PeerId peer, const v1::Hello& hello);
  absl::Status Route(PeerId peer, DaemonSet::Daemon& daemon, const v1::DaemonMessage& message);
  void OnStopping(PeerId peer, DaemonSet::Daemon& daemon, double patience_s);
  // Ends the streams of the daemons that are stopping, once their jobs are parked.
  void ReleaseStoppingDaemons();

  const std::string id_;
  const size_t max_jobs_;
  const uint64_t election_;
  Outbox outbox_;
  FailedLaunches failed_launches_;
  const JobContext context_;
  JobTable jobs_{context_.leases.lease, outbox_};
  DaemonSet daemons_{context_.leases.lease, jobs_, outbox_};
  RecordRecovery records_;
  Takeover takeover_{context_, records_, jobs_, daemons_};
  std::map<PeerId, Unidentified> unidentified_;
  bool is_stopping_ = false;  // The coordinator is stopping, and nobody can take its role.
};

}  // namespace zerod::server
