// How a coordinator takes over the jobs of earlier ones: from the records in its store, and from
// the shards and the copies of records that daemons bring when they join.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <utility>

#include "server/coordinator/daemon_set.h"
#include "server/coordinator/job_table.h"
#include "server/coordinator/record_recovery.h"

namespace zerod::server {

class Takeover {
 public:
  Takeover(const JobContext& context, RecordRecovery& records, JobTable& jobs,
           const DaemonSet& daemons)
      : context_(context), records_(records), jobs_(jobs), daemons_(daemons) {}

  // See Cluster::Restore.
  absl::Status Restore(const v1::StoredJob& stored);

  void SetRegistered(std::set<std::string> daemon_ids) { registered_ = std::move(daemon_ids); }
  // Returns whether etcd knows the daemon to be running, or nothing if etcd cannot tell.
  std::optional<bool> IsRegistered(const std::string& daemon_id) const;
  void Tick(absl::Duration elapsed);
  // Whether the coordinator began less than a lease ago, so that daemons may be on their way.
  bool is_recent() const { return age_ < context_.leases.lease; }
  // Decides whether a job may be created for this trainer, which has found no live one.
  absl::Status CheckCreation(const v1::Attach& attach) const;

  // Adopts the record that a joining daemon's Hello brings. Returns whether it has asked for
  // another record; the daemon then says Hello again.
  absl::StatusOr<bool> RecoverRecords(PeerId peer, const v1::Hello& hello);
  // Gives the shards of a daemon that has just joined to their jobs, and drops the rest.
  void ClaimShards(PeerId peer, const v1::Hello& hello);

 private:
  // Whether a daemon that etcd has registered may still be about to join.
  bool AwaitsDaemons() const;
  // Tells the jobs which of their daemons have joined without a shard. After an election that waits
  // for the other daemons, since one may bring a newer record, in which that shard has moved.
  void CountMissingShards();
  absl::StatusOr<RecordRecovery::Wanted> WantedOf(const v1::RecordSummary& copy) const;
  absl::Status Adopt(v1::StoredJob record, const v1::RecordSummary& copy);
  void DropShard(PeerId daemon, const std::string& job_id);

  const JobContext& context_;
  RecordRecovery& records_;
  JobTable& jobs_;
  const DaemonSet& daemons_;
  std::set<std::string> registered_;
  std::set<PeerId> newcomers_;  // those that CountMissingShards has not seen yet
  absl::Duration age_;
};

}  // namespace zerod::server
