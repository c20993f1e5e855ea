// The coordinator as a state machine: the daemons, the jobs, and which stream belongs to which.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/protocol.h"
#include "common/security/tokens.h"
#include "server/coordinator/job.h"
#include "server/coordinator/outbox.h"
#include "server/coordinator/record_recovery.h"

namespace zerod::server {

struct ClusterOptions {
  size_t max_jobs = kDefaultMaxJobs;
  // From any fixed moment. Only the status depends on it.
  std::function<absl::Duration()> now = absl::ZeroDuration;
  // With etcd, the one that this coordinator has won. Every job is then journaled.
  uint64_t election = 0;
  // As in StoreContents.
  std::vector<DamagedRecord> damaged = {};
  std::optional<StoreHistory> history = {};
};

// What is known of a daemon from its Hello.
v1::DaemonStatus DescribeDaemon(const v1::Hello& hello);

// Not thread-safe. Call Flush after each event.
class Cluster {
 public:
  // `new_id` makes the ids of jobs and saves. It `is_durable` if the outbox's records are kept.
  // Jobs' ids begin with `id`, which tells its own parked shards from another cluster's.
  Cluster(Leases leases, std::function<std::string()> new_id, bool is_durable = false,
          std::string id = "", ClusterOptions options = {})
      : leases_(leases),
        new_id_(std::move(new_id)),
        is_durable_(is_durable),
        id_(std::move(id)),
        options_(std::move(options)),
        recovery_(id_, options_.damaged, options_.history) {}

  // Takes up a record of an earlier coordinator's, before any stream has begun. After an error
  // that record counts as damaged, and the cluster can still be used.
  absl::Status Restore(const v1::StoredJob& stored);

  // The ids of the daemons that etcd knows to be running.
  void SetRegistered(std::set<std::string> daemon_ids) { registered_ = std::move(daemon_ids); }

  // A stream has begun. Its first message must come within the lease.
  void OnOpened(PeerId peer, const Caller& caller = {});
  void OnTrainer(PeerId peer, const v1::TrainerMessage& message);
  void OnDaemon(PeerId peer, const v1::DaemonMessage& message);
  void OnReader(PeerId peer, const v1::ReaderMessage& message);
  // The stream closed, or cannot be understood.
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
    return strangers_.empty() && lost_.empty() && jobs_.empty() && age_ >= leases_.lease;
  }

 private:
  struct Daemon {
    v1::Hello hello;
    uint64_t used_bytes = 0;
    absl::Duration silent;
    bool is_draining = false;
    bool is_stopping = false;
  };
  // A stream before its first message.
  struct Stranger {
    Caller caller;
    absl::Duration silent;
  };
  // A job that can only go back to its checkpoint.
  struct Lost {
    v1::StoredJob record;
    absl::Duration age;
  };

  // cluster.cc
  absl::Status Attach(PeerId peer, const v1::Attach& attach);
  // Of the job of that name, whether it lives or is lost; if there is one.
  absl::Status CheckOwner(const std::string& job, const Caller& caller) const;
  Job::Context JobContext();
  absl::Status OpenRead(PeerId peer, const v1::OpenRead& open);
  Job* FindJob(const std::string& name) const;
  void Forget(const std::string& lost_job);

  // cluster_creation.cc
  absl::StatusOr<Job*> CreateJob(const v1::Attach& attach, const v1::StoredJob* lost,
                                 const Caller& caller);

  // cluster_daemons.cc
  // Whether it was elected a moment ago, and a registered daemon has yet to join.
  bool AwaitsDaemons() const;
  absl::Status Greet(PeerId peer, const v1::Hello& hello);
  // Tells the jobs which of their daemons have joined without a shard. After an election that waits
  // for the other daemons, since one may bring a newer record, in which that shard has moved.
  void CountMissingShards();
  // Takes up the record that the Hello brings, and returns whether it has asked for another.
  absl::StatusOr<bool> RecoverRecords(PeerId peer, const v1::Hello& hello);
  absl::StatusOr<RecordRecovery::Wanted> WantedOf(const v1::RecordSummary& copy) const;
  // The job takes the place of any other of its name, without a word to their shards.
  absl::Status Adopt(v1::StoredJob record, const v1::RecordSummary& copy);
  absl::Status Hear(PeerId peer, const v1::DaemonMessage& message);
  void LoseDaemon(PeerId peer, const absl::Status& why);
  // Ends the streams of those that are stopping, once their jobs are parked.
  void LetDaemonsGo();
  absl::Status CheckFeatures(const v1::Attach& attach) const;
  Room RoomOn(PeerId daemon) const;
  std::vector<Candidate> OffersFor(const JobSetup& job) const;
  // By jobs' state.
  std::vector<uint64_t> UsedGpuBytes(PeerId daemon) const;

  const Leases leases_;
  const std::function<std::string()> new_id_;
  const bool is_durable_;
  const std::string id_;
  const ClusterOptions options_;
  RecordRecovery recovery_;
  bool is_stopping_ = false;
  Outbox outbox_;
  FailedLaunches failed_launches_;
  std::map<PeerId, Stranger> strangers_;
  std::map<PeerId, Daemon> daemons_;
  std::map<std::string, std::unique_ptr<Job>> jobs_;  // by id
  std::map<std::string, Lost> lost_;                  // by name
  absl::flat_hash_map<PeerId, Job*> job_of_;
  std::set<std::string> registered_;
  std::set<PeerId> newcomers_;  // daemons that CountMissingShards has yet to look at
  absl::Duration since_ping_;
  absl::Duration age_;
};

}  // namespace zerod::server
