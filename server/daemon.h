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
  // Without a `state_dir`, the default one is under this directory, which StateHome returns.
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
  // A private daemon serves one launch, which may be paused for any length of time.
  bool is_private = false;
};

class Daemon {
 public:
  // Returns once the daemon serves and has joined. `check` may end the wait. The calling thread
  // moves to the NUMA nodes of the GPUs, if there are any.
  static absl::StatusOr<std::unique_ptr<Daemon>> Start(
      const DaemonOptions& options, const std::function<absl::Status()>& check = absl::OkStatus);
  // Suspends the jobs and saves their shards in the state directory, if there is one. The daemon
  // can then only be destroyed. A hung system call cannot be interrupted, so the caller must
  // enforce the deadline by watching SaveProgress.
  absl::Status Save();
  // Tells the trainers why, and frees everything.
  ~Daemon();

  // Returns the address at which others reach the daemon.
  const Address& address() const;
  int threads() const;
  // Whether a trainer is alive or a save is under way. A daemon that is not the coordinator only
  // knows whether it has a shard.
  bool IsNeeded() const;

  // The methods from here on are thread-safe, also during Save. This number changes for as long as
  // Save makes progress.
  uint64_t SaveProgress() const;
  // Whether it is in a cluster, and not stopping.
  bool IsReady() const;
  // Takes and releases the locks that all work needs, and so hangs if the daemon has hung.
  void CheckAlive() const;
  std::string Metrics() const;
  // Reads the tokens and certificates again, and logs the result. Invalid files replace nothing.
  void Reload();

 private:
  struct Parts;
  explicit Daemon(std::unique_ptr<Parts> parts);

  const std::unique_ptr<Parts> parts_;
};

}  // namespace zerod::server
