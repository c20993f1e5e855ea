// The journal lets the next coordinator finish this one's last decision.
//
// A command that changes a job's state is recorded before it is sent, and stays in the record until
// every shard has confirmed it. No other such command is issued meanwhile, so a shard is never more
// than one command behind.
//
// A job that is not journaled records no commands. Its stamp is still recorded from its parking
// until its state next changes, so that the files which its daemons saved stay valid.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "zerod/v1/state.pb.h"

namespace zerod::server {

class Journal {
 public:
  enum class ShardState { kOutdated, kLacksPending, kCurrent };

  Journal() = default;
  explicit Journal(const v1::StoredJob::Parked& record);
  void Save(v1::StoredJob::Parked& record) const;

  // Makes this the pending command. Its stamp must be later than any before.
  void Add(const v1::DaemonCommand& command, const v1::Placement& placement);
  // A job that is not journaled calls this in place of Add.
  void NoteChange(const v1::Stamp& stamp);
  void NoteParked() { is_unchanged_ = true; }
  // Records whether that daemon has its shard in a file. The next change forgets this.
  void NoteSaved(const std::string& daemon_id, bool is_saved);
  // Awaits each shard's confirmation of the command that unparks it, which is not recorded. A shard
  // that was still parked could not catch up on a later command that it had missed.
  void AwaitUnparking(const v1::Stamp& stamp, const v1::Placement& placement);
  void Confirm(const std::string& daemon_id, const v1::Stamp& stamp);
  // Call this for a daemon whose shard has the command already, or is lost.
  void StopAwaiting(const std::string& daemon_id);

  // Classifies a shard whose last command had this stamp. Only one that `is_live`, and so not
  // parked, still has the sums, the old values or the successor that the pending command needs.
  ShardState Classify(const v1::Stamp& stamp, bool is_live) const;

  const std::optional<v1::DaemonCommand>& pending() const { return pending_; }
  // Returns the stamp of the last command that has changed the state.
  const v1::Stamp& last_change() const { return pending_ ? pending_->stamp() : confirmed_; }
  // Whether no command has changed the state since the job was parked.
  bool is_unchanged() const { return is_unchanged_; }
  bool IsSaved(const std::string& daemon_id) const { return saved_.contains(daemon_id); }
  bool Awaits(const std::string& daemon_id) const {
    return awaited_.contains(daemon_id) || unparking_.contains(daemon_id);
  }
  // While the journal is busy, no command may be added, unless each shard has answered a later one.
  bool is_busy() const { return pending_ || !unparking_.empty(); }

 private:
  void RemoveAwaited(const std::string& daemon_id);

  std::optional<v1::DaemonCommand> pending_;
  std::set<std::string> awaited_;
  v1::Stamp confirmed_;  // the last command that every shard has carried out
  v1::Stamp unparked_at_;
  std::set<std::string> unparking_;
  bool is_unchanged_ = false;
  std::set<std::string> saved_;
};

}  // namespace zerod::server
