#include "server/coordinator/job/journal.h"

#include "common/messages.h"

namespace zerod::server {

Journal::Journal(const v1::StoredJob::Parked& record)
    : confirmed_(record.is_journaled() || record.has_settled() ? record.settled()
                                                               : record.stamp()) {
  if (record.has_pending()) Add(record.pending(), record.placement());
  for (int shard = 0; shard < record.shards_size(); ++shard) {
    if (record.shards(shard).is_lost()) Excuse(record.placement().daemons(shard).daemon_id());
  }
  NoteParked();
}

void Journal::Save(v1::StoredJob::Parked& record) const {
  if (pending_) *record.mutable_pending() = *pending_;
  *record.mutable_settled() = confirmed_;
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

void Journal::AwaitWaking(const v1::Stamp& stamp, const v1::Placement& placement) {
  wakes_at_ = stamp;
  waking_.clear();
  for (const v1::Endpoint& daemon : placement.daemons()) waking_.insert(daemon.daemon_id());
}

void Journal::Confirm(const std::string& daemon_id, const v1::Stamp& stamp) {
  if (SameStamp(stamp, wakes_at_)) waking_.erase(daemon_id);
  if (pending_ && SameStamp(stamp, pending_->stamp())) StopAwaiting(daemon_id);
}

void Journal::Excuse(const std::string& daemon_id) {
  waking_.erase(daemon_id);
  StopAwaiting(daemon_id);
}

void Journal::StopAwaiting(const std::string& daemon_id) {
  awaited_.erase(daemon_id);
  if (!pending_ || !awaited_.empty()) return;
  confirmed_ = pending_->stamp();
  pending_.reset();
}

Journal::Fit Journal::Judge(const v1::Stamp& stamp, bool is_live) const {
  if (IsBefore(stamp, confirmed_)) return Fit::kOfNoUse;
  if (!pending_ || !IsBefore(stamp, pending_->stamp())) return Fit::kCurrent;
  return is_live ? Fit::kLacksPending : Fit::kOfNoUse;
}

}  // namespace zerod::server
