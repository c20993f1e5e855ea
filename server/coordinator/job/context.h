// What the components of a job work with: their cluster, and the state that they all act on.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/coordinator/job/ledger.h"
#include "server/coordinator/job/membership.h"
#include "server/coordinator/job/phase.h"
#include "server/coordinator/job/readers.h"
#include "server/coordinator/job/shard_set.h"
#include "server/coordinator/placement/candidate.h"

namespace zerod::server {

// What a job needs of its cluster, which outlives it.
struct JobContext {
  Leases leases;
  bool is_durable = false;  // The outbox's records are stored.
  FailedLaunches& failed_launches;
  Outbox& outbox;
  NewId new_id;
  std::function<Room(PeerId daemon)> room_on;
  std::function<std::vector<Candidate>(const JobSetup&)> candidates_for;
  // Returns the time. Only the status depends on it.
  std::function<absl::Duration()> now;
  // Whether etcd knows the daemon to be running. It returns nothing without etcd.
  std::function<std::optional<bool>(const std::string& daemon_id)> is_registered;
};

// The base of the classes that act on a job's ledger, shards, trainers and readers. It only refers
// to these, so they must outlive it. Each such class is constructed from a copy of one instance.
class JobComponent {
 public:
  JobComponent(const JobContext& context, const JobPhase& phase, Ledger& ledger, ShardSet& shards,
               Membership& membership, Readers& readers)
      : context_(context),
        phase_(phase),
        ledger_(ledger),
        shards_(shards),
        membership_(membership),
        readers_(readers) {}

 protected:
  // Adds a message for the trainer, with the current stamp, to the outbox.
  v1::CoordinatorMessage& To(const Trainer& trainer) {
    return outbox_.ToTrainer(trainer.peer, state_.stamp);
  }

  const JobContext& context_;
  const JobPhase& phase_;
  Ledger& ledger_;
  ShardSet& shards_;
  Membership& membership_;
  Readers& readers_;
  Outbox& outbox_ = context_.outbox;
  const JobState& state_ = ledger_.state();
  const JobSetup& setup_ = shards_.setup();
};

}  // namespace zerod::server
