// Decides when a daemon's copy of a record takes the place of the coordinator's own.
//
// That happens if the store's record is abridged, damaged, out of date or missing. A missing record
// usually means that the job has ended, so its copy is taken only if the store cannot have seen
// that.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/metadata/metadata.h"

namespace zerod::server {

class RecordRecovery {
 public:
  using Wanted = std::optional<v1::RecordCopy::Kind>;

  // Jobs' ids begin with the `cluster` in which they were created.
  RecordRecovery(std::string cluster, std::vector<DamagedRecord> damaged,
                 std::optional<StoreHistory> history);

  void NoteDamage(DamagedRecord damaged) { damaged_.push_back(std::move(damaged)); }
  // The record has no `parked`. That may be only because the write of its suspension failed.
  void NoteInterrupted(const v1::StoredJob& record);
  // The job's record is being written or removed, which ends any damage to it.
  void NoteWrite(const std::string& job);
  void NoteDeletion(const std::string& job) { interrupted_.erase(job); }
  // The cluster has this job, from its store or from a daemon's `copy`.
  void NoteJob(const std::string& job_id, const v1::RecordSummary* copy = nullptr);

  // Refuses a daemon that has shards of another cluster, unless that cluster had an etcd, which may
  // be gone, and this one `may_inherit`: it has no jobs, and can keep records. With etcd, it must
  // never have had any.
  absl::Status CheckShards(const v1::Hello& hello, bool may_inherit) const;
  // For a copy whose job is suspended under `own` record. It `has_trained` if this coordinator has
  // admitted trainers to it, whose work no copy may undo.
  static Wanted Compare(const v1::RecordSummary& copy, const v1::StoredJob& own, bool has_trained);
  // For a copy whose job the cluster does not have.
  bool IsMissing(const v1::RecordSummary& copy, bool is_name_in_use) const;
  // Whether a shard that no job claims, and that has no copy, may be a damaged record's.
  bool has_damage() const { return !damaged_.empty(); }
  bool is_in_etcd() const { return history_.has_value(); }
  // Whether a job was taken up from a copy that etcd had not seen.
  bool has_lost_writes() const { return has_lost_writes_; }

  // An error if that job's record is damaged.
  absl::Status CheckRecord(const std::string& job) const;
  std::vector<std::string> Faults() const;

 private:
  std::string ClusterOf(const std::string& job_id) const {
    return job_id.substr(0, cluster_.size());
  }

  const std::string cluster_;
  std::vector<DamagedRecord> damaged_;
  const std::optional<StoreHistory> history_;
  std::set<std::string> known_clusters_;  // its own, and those in which its jobs were created
  std::map<std::string, std::string> interrupted_;  // jobs' ids, by name
  bool has_lost_writes_ = false;
};

}  // namespace zerod::server
