// The daemons that have joined a cluster, and the room that they have left.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/coordinator/job_table.h"
#include "server/coordinator/placement/candidate.h"

namespace zerod::server {

// Returns the part of a daemon's status that its Hello gives.
v1::DaemonStatus DescribeDaemon(const v1::Hello& hello);

// Refuses a Hello that is malformed, or of another protocol version.
absl::Status CheckHello(const v1::Hello& hello, const Caller& caller);

class DaemonSet {
 public:
  struct Daemon {
    std::string Name() const { return "daemon " + hello.endpoint().address(); }

    v1::Hello hello;  // Its shards and its record have been cleared.
    uint64_t used_bytes = 0;
    absl::Duration silent;
    bool is_draining = false;
    bool is_stopping = false;
  };

  DaemonSet(absl::Duration lease, const JobTable& jobs, Outbox& outbox)
      : lease_(lease), jobs_(jobs), outbox_(outbox) {}

  const std::map<PeerId, Daemon>& all() const { return daemons_; }
  // Returns null if the peer is no daemon.
  Daemon* Find(PeerId peer);
  std::optional<PeerId> FindIf(absl::FunctionRef<bool(const v1::Endpoint&)> matches) const;
  // Adds the daemon, and sends it Welcome.
  void Add(PeerId peer, v1::Hello hello);
  Daemon Remove(PeerId peer) { return std::move(daemons_.extract(peer).mapped()); }
  // Tells the daemon, and returns whether that is a change.
  bool SetDraining(PeerId peer, bool is_draining);
  // Pings the daemons, and returns those whose lease has lapsed.
  std::vector<PeerId> Tick(absl::Duration elapsed);

  // Refuses a trainer that needs a feature which some daemon lacks.
  absl::Status CheckFeatures(const v1::Attach& attach) const;
  // Refuses a new job at once if no daemon is in use, or none could even hold its tensors' names.
  absl::Status CheckCapacity(const v1::JobSpec& spec) const;
  Room RoomOn(PeerId peer) const;
  std::vector<Candidate> CandidatesFor(const JobSetup& job) const;
  void Describe(v1::ClusterStatus& status) const;

 private:
  // Returns the memory that all jobs have claimed on the daemon, with an entry for each GPU.
  v1::ShardSize ClaimsOn(PeerId peer) const;

  const absl::Duration lease_;
  const JobTable& jobs_;
  Outbox& outbox_;
  std::map<PeerId, Daemon> daemons_;
  absl::Duration since_ping_;
};

}  // namespace zerod::server
