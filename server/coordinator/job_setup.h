// The properties of a job that change only when it is created, amended or moved.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/checkpoint/names.h"
#include "common/layout.h"
#include "server/coordinator/outbox.h"

namespace zerod::server {

// Returns an id that was never used before.
using NewId = std::function<std::string()>;

struct Leases {
  // A silent daemon is lost after this long, and so is a silent trainer that holds someone up.
  absl::Duration lease;
  // Whether a silent trainer that holds up nobody is lost too, after its step timeout.
  bool expire_idle = true;
};

struct JobSetup {
  struct Shard {
    PeerId daemon = 0;  // 0 while the job is suspended and the daemon is absent
    uint64_t chunks = 0;
    v1::ShardSize size;
    std::vector<std::string> checkpoint_roots;
    uint64_t spared_bytes = 0;  // the main memory that its chunks on GPUs would take
    bool is_lost = false;       // It has no daemon, and its backups are not promoted yet.
  };

  uint32_t replicas() const { return std::max(placement.replicas(), 1U); }
  // Returns how many other daemons each of the job's daemons exchanges sums with.
  size_t peers() const { return replicas() > 1 ? shards.size() - 1 : 0; }

  // Returns the name of the token that created the job.
  const std::string& owner() const { return placement.owner().name(); }

  std::set<PeerId> Daemons() const {
    std::set<PeerId> daemons;
    for (const Shard& shard : shards) daemons.insert(shard.daemon);
    return daemons;
  }

  // Returns the index of that daemon's shard, if it has one.
  std::optional<size_t> ShardOn(PeerId daemon) const {
    const auto found = std::ranges::find(shards, daemon, &Shard::daemon);
    if (found == shards.end()) return std::nullopt;
    return found - shards.begin();
  }

  const std::string& DaemonId(size_t shard) const {
    return placement.daemons(static_cast<int>(shard)).daemon_id();
  }

  // Returns a name like "daemon ADDRESS".
  std::string DaemonName(size_t shard) const {
    return "daemon " + placement.daemons(static_cast<int>(shard)).address();
  }

  // Whether a daemon with these roots may write the job's checkpoints there.
  bool MayWrite(const std::vector<std::string>& roots, const std::string& directory) const {
    const v1::Owner& owner = placement.owner();
    return std::ranges::any_of(roots, [&](const std::string& root) {
      const std::string folder = absl::StrCat(root, root == "/" ? "" : "/", owner.name());
      return checkpoint::IsUnder(directory, owner.is_confined() ? folder : root);
    });
  }

  std::string name;
  std::string id;
  bool ephemeral = false;
  v1::JobSpec spec;
  Layout layout;
  v1::Tier tier = v1::TIER_CPU;
  v1::Tier asked_tier = v1::TIER_CPU;  // TIER_GPU falls back to TIER_CPU
  std::vector<std::string> gpus;       // as in Attach
  v1::GpuLimits gpu_limits;
  v1::Placement placement;
  std::vector<Shard> shards;  // one for each daemon of the placement
  Leases leases;
  std::vector<std::string> needs;  // the features that its trainers have asked for
  bool is_durable = false;         // Its records outlive the coordinator.
  bool is_journaled = false;       // as in CreateShard
};

}  // namespace zerod::server
