// A job's shards: which daemon has each, what they are told, and which have yet to answer.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/coordinator/job/journal.h"
#include "server/coordinator/job/record.h"
#include "server/coordinator/job_setup.h"
#include "server/coordinator/outbox.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::server {

// Only this class writes the JobSetup. Shards are named by their index there.
class ShardSet {
 public:
  // Commands carry the stamp that `state` has when they are sent.
  ShardSet(JobSetup setup, Journal journal, const JobState& state, Outbox& outbox);

  const JobSetup& setup() const { return setup_; }
  // The generation rises whenever the spec or the placement must be recorded again.
  uint64_t generation() const { return generation_; }
  const Journal& journal() const { return journal_; }
  void AddNeeds(const v1::Attach& attach);
  // Returns whether the limits have changed.
  bool SetGpuLimits(v1::GpuLimits limits);
  void Replace(JobSetup next);

  v1::DaemonCommand& To(PeerId daemon);
  // Sends the command to every shard whose daemon is connected.
  void Tell(v1::DaemonCommand command);
  // Sends a command that changes the state. The stamp must be new, and the journal not busy.
  void Announce(v1::DaemonCommand command);
  void Confirm(size_t shard, const v1::Stamp& stamp);
  // Asks these daemons to build their shards of `next`. `create` has any sources or donors.
  void Create(const JobSetup& next, const std::set<PeerId>& daemons, v1::CreateShard create = {});

  // Awaits an answer from every shard that is not lost.
  void AwaitAll();
  void NoteAnswer(size_t shard) { awaited_.erase(shard); }
  void AwaitNone() { awaited_.clear(); }
  bool Awaits(size_t shard) const { return awaited_.contains(shard); }
  bool have_all_answered() const { return awaited_.empty(); }

  // Stops the shards serving, under the stamp that the caller has just raised, and awaits them.
  void Park();
  // Records that the daemon of a parked shard has gone. It may come back with the shard.
  void MarkAbsent(size_t shard);
  std::vector<size_t> Absent() const;
  // Returns the step of that daemon's shard, if it is later than the record's.
  std::optional<uint64_t> StepAheadOfRecord(const v1::Hello& hello) const;
  // Takes the absent shard back and returns true, if the daemon's copy can be brought up to date.
  bool TakeBack(size_t shard, PeerId daemon, const v1::Hello& hello);

  bool HasLost() const;
  // Whether every chunk has a whole copy on another shard.
  bool CanSpare(size_t shard);
  // CanSpare(shard) must be true. The shard stays in the placement until Regroup.
  void MarkLost(size_t shard);
  // Promotes the backups of lost shards, and has the rest serve under the stamp that the caller has
  // just raised.
  void Regroup(v1::DaemonCommand roster);
  // Tells the shards of a job with replicas their roles, which starts every fill afresh.
  void AssignRoles();
  // Returns whether that was the last shard to fill its new copies.
  bool OnFilled(size_t shard, const v1::Stamp& stamp);
  bool is_filling() const { return !unfilled_.empty(); }

  void Describe(v1::JobStatus& status) const;

 private:
  bool IsUnchangedOnRecord() const { return setup_.is_durable && journal_.is_unchanged(); }

  const JobState& state_;
  Outbox& outbox_;
  JobSetup setup_;
  uint64_t generation_ = 0;
  Journal journal_;
  std::set<size_t> awaited_;
  v1::Stamp roles_stamp_;  // the stamp of the last AssignRoles
  std::set<size_t> unfilled_;
  uint64_t failovers_ = 0;
};

}  // namespace zerod::server
