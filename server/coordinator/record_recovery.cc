#include "server/coordinator/record_recovery.h"

#include <algorithm>

#include "common/messages.h"
#include "common/status.h"
#include "common/text.h"

namespace zerod::server {
namespace {

bool IsFromEtcd(const v1::RecordSummary& copy) { return !copy.origin().coordinator().empty(); }

}  // namespace

RecordRecovery::RecordRecovery(std::string cluster, std::vector<DamagedRecord> damaged,
                               std::optional<StoreHistory> history)
    : cluster_(std::move(cluster)),
      damaged_(std::move(damaged)),
      history_(std::move(history)),
      known_clusters_{cluster_} {}

void RecordRecovery::NoteInterrupted(const v1::StoredJob& record) {
  // With etcd no write is ever skipped.
  if (!history_) interrupted_[record.name()] = record.id();
}

void RecordRecovery::NoteWrite(const std::string& job) {
  std::erase_if(damaged_, [&](const DamagedRecord& damaged) { return damaged.is_of(job); });
}

void RecordRecovery::NoteJob(const std::string& job_id, const v1::RecordSummary* copy) {
  known_clusters_.insert(ClusterOf(job_id));
  if (copy == nullptr) return;
  interrupted_.erase(copy->job());
  has_lost_writes_ |= history_ && !history_->Has(copy->origin());
}

absl::Status RecordRecovery::CheckShards(const v1::Hello& hello, bool may_inherit) const {
  std::set<std::string> clusters = known_clusters_;
  may_inherit &= !history_ || history_->writes.empty();
  for (const v1::RecordSummary& copy : hello.records()) {
    if ((may_inherit && IsFromEtcd(copy)) || !CheckRecord(copy.job()).ok()) {
      clusters.insert(ClusterOf(copy.stamp().job_id()));
    }
  }
  const auto is_own = [&](const v1::Stamp& stamp) {
    return clusters.contains(ClusterOf(stamp.job_id()));
  };
  if (std::ranges::all_of(hello.parked(), is_own) && std::ranges::all_of(hello.live(), is_own)) {
    return absl::OkStatus();
  }
  return Refused(
      "this daemon holds shards of another cluster; check its --join or --etcd and the "
      "coordinator's --state-dir, or give them up by removing *.shard from its own and starting "
      "it again");
}

RecordRecovery::Wanted RecordRecovery::Compare(const v1::RecordSummary& copy,
                                               const v1::StoredJob& own, bool has_trained) {
  const v1::Stamp last_change = Summarize(own).last_change();
  const bool is_abridged = own.parked().is_abridged();
  const bool is_better = SameStamp(copy.last_change(), last_change)
                             ? is_abridged || IsBefore(own.parked().stamp(), copy.stamp())
                             : IsBefore(last_change, copy.last_change()) && !has_trained;
  if (is_better) return v1::RecordCopy::KIND_WHOLE;
  if (is_abridged && SameStamp(copy.draft(), last_change)) return v1::RecordCopy::KIND_DRAFT;
  return std::nullopt;
}

bool RecordRecovery::IsMissing(const v1::RecordSummary& copy, bool is_name_in_use) const {
  const auto interrupted = interrupted_.find(copy.job());
  if (interrupted != interrupted_.end() && interrupted->second == copy.stamp().job_id()) {
    return !is_name_in_use;
  }
  if (!CheckRecord(copy.job()).ok()) return true;
  if (history_) return !history_->Has(copy.origin());
  // A state directory cannot have seen the end of a job that another cluster kept in etcd.
  return IsFromEtcd(copy) && ClusterOf(copy.stamp().job_id()) != cluster_;
}

absl::Status RecordRecovery::CheckRecord(const std::string& job) const {
  const auto found = std::ranges::find_if(
      damaged_, [&](const DamagedRecord& damaged) { return damaged.is_of(job); });
  if (found == damaged_.end()) return absl::OkStatus();
  return Refused("job '", job, "' cannot go on until a daemon with a copy of its record joins (",
                 found->why, "); to give the job up, use zeroctl delete");
}

std::vector<std::string> RecordRecovery::Faults() const {
  std::vector<std::string> faults;
  faults.reserve(damaged_.size());
  for (const DamagedRecord& damaged : damaged_) faults.push_back(Printable(damaged.why));
  return faults;
}

}  // namespace zerod::server
