// How a job outlasts its daemons' restarts and losses.
//
// Either way its members are first sent away. That ends whatever was under way, as their loss
// would, and leaves every shard at one version.
//
// For a restart the shards are then parked, under a stamp of their own, until all their daemons are
// back. A coordinator that takes up a journaled job brings its shards to that same point. The files
// that daemons save of them stay valid until the job's state next changes.
//
// After a loss, backups are promoted. A move then makes room for new copies, and these fill while
// the job trains on. If a chunk has no other copy, the job's state is lost.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "server/coordinator/job/mover.h"

namespace zerod::server {

// A daemon that has asked to stop, while the job finishes the step that its trainers hold.
struct Departure {
  PeerId daemon = 0;
  absl::Status why;
  // How much longer the daemon can wait for the step.
  absl::Duration patience;
  // The daemon whose return the job must then wait for, unless other copies take over. 0 stands
  // for a coordinator that nobody replaces.
  std::optional<PeerId> awaited;
  // The daemon is the elected coordinator, so trainers should wait for the next one.
  bool resigns = false;
};

class Recovery : private JobComponent {
 public:
  // `lose_state` ends the job. `was_live` says that it is suspended because a coordinator was lost.
  Recovery(const JobComponent& job, Reconfiguration& reconfiguration, Mover& mover, bool was_live,
           std::function<void(const absl::Status&)> lose_state)
      : JobComponent(job),
        reconfiguration_(reconfiguration),
        mover_(mover),
        lose_state_(std::move(lose_state)),
        was_live_(was_live) {}

  void AddDeparture(Departure departure);
  bool has_departures() const { return !departures_.empty(); }
  bool IsDeparting(PeerId daemon) const;
  bool has_resigned() const { return has_resigned_; }
  // Acts on a departure that need not or cannot wait for a step. Returns whether there was one.
  bool TakeDueDeparture();
  // Returns the daemons whose return the job must wait for. 0 stands for the coordinator.
  const std::set<PeerId>& stopping() const { return stopping_; }
  bool was_live() const { return was_live_; }
  // Whether the job is in no state to take new members.
  bool BlocksAdmission() const;
  void Tick(absl::Duration elapsed);

  // Parks the shards because a daemon is stopping. The job must have no members.
  void Park();
  // Gives up a suspended job's daemons that have not come back in time. Returns whether it has.
  bool GiveUpOnAbsent();
  // Returns whether a suspended job's shards are all back. If so, the caller must call Regroup.
  bool EndSuspension();
  // Promotes backups, and has the shards serve under a new stamp.
  void Regroup(v1::DaemonCommand roster);

  // Returns whether the job takes back a shard from this daemon, which has just joined.
  bool OnHello(PeerId daemon, const v1::Hello& hello);
  // Suspends the job and returns true if this daemon, which was lost, has the only copy of some
  // chunk in a file that is still valid.
  bool AwaitFileOf(PeerId daemon, const std::string& loss);
  // `loss` says what happened. A parked shard stays valid if the daemon `may_return`.
  void LoseDaemon(PeerId daemon, const std::string& loss, bool may_return);
  // Handles a daemon's report that its shard, or the one that it was building, has failed.
  void OnShardLost(PeerId daemon, const v1::Error& error);

 private:
  void SuspendFor(PeerId daemon, const absl::Status& why);
  void LoseShard(size_t shard, const absl::Status& why);
  void SendMembersAway(const absl::Status& why);

  Reconfiguration& reconfiguration_;
  Mover& mover_;
  const std::function<void(const absl::Status&)> lose_state_;
  std::vector<Departure> departures_;
  bool has_resigned_ = false;
  std::set<PeerId> stopping_;
  bool was_live_;
  absl::Duration absent_for_;
};

}  // namespace zerod::server
