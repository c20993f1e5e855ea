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

  // A job's id begins with the id of the `cluster` in which it was created.
  RecordRecovery(std::string cluster, std::vector<DamagedRecord> damaged,
                 std::optional<StoreHistory> history);

  void NoteDamage(DamagedRecord damaged) { damaged_.push_back(std::move(damaged)); }
  // Notes a record without `parked`. The job may have been parked, and only that write failed.
  void NoteInterrupted(const v1::StoredJob& record);
  // Notes that the job's record is being written or removed, which ends any damage to it.
  void NoteWrite(const std::string& job);
  void NoteDeletion(const std::string& job) { interrupted_.erase(job); }
  // Notes that the cluster has this job, from its store or from a daemon's `copy`.
  void NoteJob(const std::string& job_id, const v1::RecordSummary* copy = nullptr);

  // Refuses a daemon that has shards of another cluster. They are accepted if that cluster used
  // etcd, which may be gone, and this one `may_inherit` them: it has no jobs and can store records.
  // If this cluster uses etcd too, that must never have had any job.
  absl::Status CheckShards(const v1::Hello& hello, bool may_inherit) const;
  // Decides whether to ask for a copy of a job that is suspended with its `own` record. The job
  // `has_trained` if this coordinator has admitted trainers, whose work no copy may undo.
  static Wanted Compare(const v1::RecordSummary& copy, const v1::StoredJob& own, bool has_trained);
  // Decides whether to ask for a copy of a job that the cluster does not have.
  bool IsMissing(const v1::RecordSummary& copy, bool is_name_in_use) const;
  // While this is true, a shard that no job claims may belong to a damaged record.
  bool has_damage() const { return !damaged_.empty(); }
  bool is_in_etcd() const { return history_.has_value(); }
  // Whether a job was taken up from a copy that etcd had not seen.
  bool has_lost_writes() const { return has_lost_writes_; }

  // Fails if that job's record is damaged.
  absl::Status CheckRecord(const std::string& job) const;
  std::vector<std::string> Faults() const;

 private:
  std::string ClusterOf(const std::string& job_id) const {
    return job_id.substr(0, cluster_.size());
  }

  const std::string cluster_;
  std::vector<DamagedRecord> damaged_;
  const std::optional<StoreHistory> history_;
  std::set<std::string> known_clusters_;            // this one, and those that created its jobs
  std::map<std::string, std::string> interrupted_;  // jobs' ids, by name
  bool has_lost_writes_ = false;
};

}  // namespace zerod::server
