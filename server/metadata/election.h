// A daemon's client of the election in etcd. It keeps the daemon registered, watches who the
// coordinator is, and campaigns when there is none.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/metadata/etcd_client.h"
#include "server/metadata/metadata.h"

namespace zerod::server {

// Safety does not depend on clocks: a coordinator that does not know that it is deposed can record
// nothing, and so announces nothing. Thread-safe.
class Election {
 public:
  struct Leader {
    uint64_t election = 0;
    std::string address;
    bool is_self = false;
  };
  // All are called from the election's thread.
  struct Hooks {
    std::function<absl::Status(Leadership)> begin;
    std::function<void(const absl::Status& why)> end;
    std::function<bool()> is_leader;
    std::function<void(const std::set<std::string>& daemon_ids)> on_registered;
    std::function<void(uint64_t election)> on_leader;
  };

  // Registers the daemon from now on.
  Election(EtcdOptions options, std::string daemon_id, absl::Duration lease, Hooks hooks);
  ~Election() { Stop(); }

  // Makes the daemon a candidate. Call it once the daemon serves at this address.
  void Campaign(const std::string& address);
  // Ends the candidacy. A daemon that is the coordinator remains so.
  void Withdraw() { SetRole(Role::kWithdrawn); }
  // Ends the candidacy, and soon gives up the coordinator's role too.
  void Resign() { SetRole(Role::kResigned); }
  // Ends its leadership and its registration. No hook is called afterwards.
  void Stop();

  // Fails with UNAVAILABLE, and the reason, if there is no leader yet.
  absl::StatusOr<Leader> AwaitLeader(absl::Duration timeout);
  // Returns why etcd cannot be used now, or an empty string.
  std::string trouble();

 private:
  using Clock = std::chrono::steady_clock;
  enum class Role { kLoading, kCampaigning, kWithdrawn, kResigned };

  void Run();
  absl::Status Round();
  absl::Status Register(const std::string& address);
  absl::Status Follow(const etcd::KeyValue& key, Role role);
  void EndLeadership(const absl::Status& why);
  void SetRole(Role role);
  void SetLeader(std::optional<Leader> leader);
  // Returns false once the thread should stop.
  bool Pause(absl::Duration time);

  EtcdClient etcd_;
  const std::string daemon_id_;
  const absl::Duration lease_;
  const Hooks hooks_;

  // Only the election's thread uses the following fields.
  int64_t lease_id_ = 0;
  absl::Duration ttl_;
  Clock::time_point renewed_;
  std::optional<std::string> registered_as_;
  std::string cluster_id_;
  int64_t last_won_ = 0;
  bool leads_ = false;
  std::unique_ptr<rpc::Stream> watch_;

  absl::Mutex mutex_;
  Role role_ ABSL_GUARDED_BY(mutex_) = Role::kLoading;
  std::string address_ ABSL_GUARDED_BY(mutex_);
  std::optional<Leader> leader_ ABSL_GUARDED_BY(mutex_);
  absl::Status trouble_ ABSL_GUARDED_BY(mutex_);
  bool wakes_early_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_watching_ ABSL_GUARDED_BY(mutex_) = false;
  bool stops_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace zerod::server
