#include "server/coordinator/job/journal.h"

#include "common/messages.h"

namespace zerod::server {

Journal::Journal(const v1::StoredJob::Parked& record)
    : confirmed_(record.has_last_confirmed() ? record.last_confirmed() : record.stamp()) {
  if (record.has_pending()) Add(record.pending(), record.placement());
  for (int shard = 0; shard < record.shards_size(); ++shard) {
    if (record.shards(shard).is_lost()) StopAwaiting(record.placement().daemons(shard).daemon_id());
  }
  NoteParked();
}

void Journal::Save(v1::StoredJob::Parked& record) const {
  if (pending_) *record.mutable_pending() = *pending_;
  *record.mutable_last_confirmed() = confirmed_;
}

void Journal::Add(const v1::DaemonCommand& command, const v1::Placement& placement) {
  NoteChange(last_change());
  pending_ = command;
  awaited_.clear();
  for (const v1::Endpoint& daemon : placement.daemons()) awaited_.insert(daemon.daemon_id());
}

void Journal::NoteChange(const v1::Stamp& stamp) {
  confirmed_ = stamp;
  is_unchanged_ = false;
  saved_.clear();
}

void Journal::NoteSaved(const std::string& daemon_id, bool is_saved) {
  is_saved ? void(saved_.insert(daemon_id)) : void(saved_.erase(daemon_id));
}

void Journal::AwaitUnparking(const v1::Stamp& stamp, const v1::Placement& placement) {
  unparked_at_ = stamp;
  unparking_.clear();
  for (const v1::Endpoint& daemon : placement.daemons()) unparking_.insert(daemon.daemon_id());
}

void Journal::Confirm(const std::string& daemon_id, const v1::Stamp& stamp) {
  if (SameStamp(stamp, unparked_at_)) unparking_.erase(daemon_id);
  if (pending_ && SameStamp(stamp, pending_->stamp())) RemoveAwaited(daemon_id);
}

void Journal::StopAwaiting(const std::string& daemon_id) {
  unparking_.erase(daemon_id);
  RemoveAwaited(daemon_id);
}

void Journal::RemoveAwaited(const std::string& daemon_id) {
  awaited_.erase(daemon_id);
  if (!pending_ || !awaited_.empty()) return;
  confirmed_ = pending_->stamp();
  pending_.reset();
}

Journal::ShardState Journal::Classify(const v1::Stamp& stamp, bool is_live) const {
  if (IsBefore(stamp, confirmed_)) return ShardState::kOutdated;
  if (!pending_ || !IsBefore(stamp, pending_->stamp())) return ShardState::kCurrent;
  return is_live ? ShardState::kLacksPending : ShardState::kOutdated;
}

}  // namespace zerod::server
