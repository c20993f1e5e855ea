// One daemon: shards, the transports that reach them, and the coordinator if it is the first or has
// been elected.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/address.h"
#include "common/protocol.h"
#include "server/tiers/gpus.h"
#include "zerod/credentials.h"

namespace zerod::server {

// See `zerod --help`.
struct DaemonOptions {
  Address listen;
  std::optional<Address> advertise;
  std::string join;
  std::vector<Address> etcd;
  std::string etcd_prefix = "/zerod";
  CredentialFiles etcd_credentials;
  absl::Duration join_timeout = absl::Seconds(10);
  std::string socket_dir;
  std::string state_dir;
  // Without a `state_dir`, it has its default one under this, which is as StateHome returns it.
  std::optional<std::string> state_home;
  absl::Duration shutdown_timeout = absl::Minutes(2);
  uint64_t memory_bytes = 0;
  std::vector<std::string> nvme_dirs;
  std::vector<std::string> checkpoint_roots;
  GpuOptions gpus;
  std::vector<std::string> near_gpus;  // PCI addresses; with none, those of `gpus`
  std::string sysfs = "/sys";
  int threads = 0;  // 0 follows the CPUs and the GPUs
  absl::Duration lease = absl::Seconds(kDefaultLeaseS);
  CredentialFiles credentials;
  bool insecure = false;
  size_t max_jobs = kDefaultMaxJobs;
  size_t max_connections = kDefaultMaxConnections;
  std::string metrics_address;  // only for its status
  // It serves one launch, which may be stopped for any length of time.
  bool is_private = false;
};

class Daemon {
 public:
  // Returns once it serves and has joined. `check` may end the wait. The calling thread moves to
  // the NUMA nodes of the GPUs, if there are any.
  static absl::StatusOr<std::unique_ptr<Daemon>> Start(
      const DaemonOptions& options, const std::function<absl::Status()>& check = nullptr);
  // With a state directory: has its jobs suspended, and saves their shards there. Then it can only
  // be destroyed. A system call that hangs cannot be taken back, so the caller must keep the
  // deadline, by watching SaveProgress.
  absl::Status Save();
  // Tells the trainers why, and frees everything.
  ~Daemon();

  // The address at which others reach it.
  const Address& address() const;
  int threads() const;
  // Whether a trainer is alive or a save under way. Any but the coordinator knows only whether
  // it has a shard.
  bool IsNeeded() const;

  // These are thread-safe, also during Save.
  // It changes for as long as Save is getting further.
  uint64_t SaveProgress() const;
  // Whether it is in a cluster, and not stopping.
  bool IsReady() const;
  // Returns once it has had the locks that all work needs, so not if the daemon has hung.
  void CheckAlive() const;
  std::string Metrics() const;
  // Reads its tokens and certificates again, and logs how that went. What it cannot use replaces
  // nothing.
  void Reload();

 private:
  struct Parts;
  explicit Daemon(std::unique_ptr<Parts> parts);

  const std::unique_ptr<Parts> parts_;
};

}  // namespace zerod::server
