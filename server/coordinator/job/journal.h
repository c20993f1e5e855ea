// What lets the next coordinator finish this one's last decision.
//
// A command that changes a job's state is put on record before it is sent, and stays there until
// every shard has confirmed it. No other such command is issued meanwhile, so a shard is never
// more than this one behind.
//
// A job that is not journaled has no such command on record. But from its parking until its state
// next changes it is on record too, so the files that its daemons saved stay of use.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "zerod/v1/state.pb.h"

namespace zerod::server {

class Journal {
 public:
  enum class Fit { kOfNoUse, kLacksPending, kCurrent };

  Journal() = default;
  explicit Journal(const v1::StoredJob::Parked& record);
  void Save(v1::StoredJob::Parked& record) const;

  // Its stamp is later than any before.
  void Add(const v1::DaemonCommand& command, const v1::Placement& placement);
  // In place of Add, for a job that is not journaled.
  void NoteChange(const v1::Stamp& stamp);
  void NoteParked() { is_unchanged_ = true; }
  // Whether that daemon would still have its shard after a crash, until the next change.
  void NoteSaved(const std::string& daemon_id, bool is_saved);
  // For a command that changes nothing and is not kept, but ends the shards' being parked. One that
  // is parked could not make up for a command that it has missed.
  void AwaitWaking(const v1::Stamp& stamp, const v1::Placement& placement);
  void Confirm(const std::string& daemon_id, const v1::Stamp& stamp);
  // Its shard has the command already, or is lost.
  void Excuse(const std::string& daemon_id);

  // Of a shard whose last command had this stamp. Only one that `is_live` still has the sums, the
  // old values or the successor that the pending command needs.
  Fit Judge(const v1::Stamp& stamp, bool is_live) const;

  const std::optional<v1::DaemonCommand>& pending() const { return pending_; }
  // The stamp of the last command that has changed the state.
  const v1::Stamp& last_change() const { return pending_ ? pending_->stamp() : confirmed_; }
  // Whether no command has changed the state since the job was parked.
  bool is_unchanged() const { return is_unchanged_; }
  bool IsSaved(const std::string& daemon_id) const { return saved_.contains(daemon_id); }
  bool Awaits(const std::string& daemon_id) const {
    return awaited_.contains(daemon_id) || waking_.contains(daemon_id);
  }
  // Until it is not, no command may be added, unless each shard has answered a later one.
  bool is_busy() const { return pending_ || !waking_.empty(); }

 private:
  void StopAwaiting(const std::string& daemon_id);

  std::optional<v1::DaemonCommand> pending_;
  std::set<std::string> awaited_;
  v1::Stamp confirmed_;  // Of the last command that every shard has carried out.
  v1::Stamp wakes_at_;
  std::set<std::string> waking_;
  bool is_unchanged_ = false;
  std::set<std::string> saved_;
};

}  // namespace zerod::server
