#include "server/metadata/election.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/status.h"
#include "common/text.h"
#include "server/log.h"
#include "server/metadata/etcd_metadata.h"

namespace zerod::server {
namespace {

constexpr char kClusterKey[] = "cluster";
constexpr char kDaemonsPrefix[] = "daemons/";
constexpr int kRoundsPerLease = 4;
// This is also the least time between two rounds.
constexpr absl::Duration kRoundPause = absl::Milliseconds(20);
constexpr absl::Duration kPauseAfterFailure = absl::Milliseconds(250);

}  // namespace

Election::Election(EtcdOptions options, std::string daemon_id, absl::Duration lease, Hooks hooks)
    : etcd_(std::move(options), std::max(absl::Seconds(1), lease / kRoundsPerLease)),
      daemon_id_(std::move(daemon_id)),
      lease_(lease),
      hooks_(std::move(hooks)),
      thread_([this] { Run(); }) {}

void Election::Stop() {
  if (!thread_.joinable()) return;
  {
    absl::MutexLock lock(&mutex_);
    stops_ = true;
  }
  thread_.join();
}

void Election::Campaign(const std::string& address) {
  {
    absl::MutexLock lock(&mutex_);
    address_ = address;
  }
  SetRole(Role::kCampaigning);
}

void Election::SetRole(Role role) {
  absl::MutexLock lock(&mutex_);
  role_ = std::max(role_, role);
  wakes_early_ = true;
}

absl::StatusOr<Election::Leader> Election::AwaitLeader(absl::Duration timeout) {
  const auto is_known = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return leader_.has_value(); };
  absl::MutexLock lock(&mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&is_known), timeout);
  if (leader_) return *leader_;
  return Unavailable(trouble_.ok() ? "no coordinator has been elected yet" : trouble_.message());
}

std::string Election::trouble() {
  absl::MutexLock lock(&mutex_);
  return std::string(trouble_.message());
}

void Election::SetLeader(std::optional<Leader> leader) {
  const uint64_t election = leader ? leader->election : 0;
  {
    absl::MutexLock lock(&mutex_);
    leader_ = std::move(leader);
  }
  if (election != 0) hooks_.on_leader(election);
}

bool Election::Pause(absl::Duration time) {
  absl::SleepFor(kRoundPause);
  const auto is_due = [this]()
                          ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return stops_ || wakes_early_; };
  absl::MutexLock lock(&mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&is_due), time - kRoundPause);
  wakes_early_ = false;
  return !stops_;
}

void Election::Run() {
  size_t failures = 0;  // in a row
  for (absl::Duration pause; Pause(pause);) {
    const absl::Status status = Round();
    failures = status.ok() ? 0 : failures + 1;
    // A failure is reported only once every member of etcd has been tried.
    const bool tried_all = failures >= etcd_.members();
    pause = status.ok() ? lease_ / kRoundsPerLease : tried_all ? kPauseAfterFailure : kRoundPause;
    if (!status.ok() && absl::FromChrono(Clock::now() - renewed_) >= ttl_) {
      EndLeadership(Unavailable("its lease has lapsed: ", status.message()));
    }
    if (!status.ok() && !tried_all) continue;
    absl::MutexLock lock(&mutex_);
    if (std::exchange(trouble_, status).ok() == status.ok()) continue;
    status.ok() ? Log(LogLevel::kInfo, "etcd is of use again")
                : Log(LogLevel::kWarning, "cannot use etcd: ", status.message());
  }
  EndLeadership(Unavailable("it was shut down"));
  watch_.reset();
  if (lease_id_ != 0 && failures == 0) etcd_.Revoke(lease_id_).IgnoreError();  // or it lapses
}

void Election::EndLeadership(const absl::Status& why) {
  if (!std::exchange(leads_, false)) return;
  Log(LogLevel::kInfo, "no longer the coordinator: ", why.message());
  SetLeader(std::nullopt);
  hooks_.end(Unavailable("the coordinator has stepped down: ", why.message()));
}

absl::Status Election::Register(const std::string& address) {
  const std::string key = etcd_.Key(kDaemonsPrefix + daemon_id_);
  const Clock::time_point asked = Clock::now();
  if (lease_id_ != 0) {
    ZEROD_ASSIGN_OR_RETURN(const bool is_alive, etcd_.KeepAlive(lease_id_));
    if (!is_alive) {
      lease_id_ = 0;
      EndLeadership(Unavailable("its lease has lapsed"));
    }
  }
  if (lease_id_ == 0) {
    if (cluster_id_.empty()) {
      // An earlier process of this daemon may still seem to be the coordinator.
      ZEROD_ASSIGN_OR_RETURN(const EtcdClient::Reading last, etcd_.Get(key));
      if (last.found) ZEROD_RETURN_IF_ERROR(etcd_.Revoke(last.found->lease()));
    }
    ZEROD_ASSIGN_OR_RETURN(const etcd::LeaseResponse granted, etcd_.Grant(lease_));
    lease_id_ = granted.id();
    ttl_ = absl::Seconds(granted.ttl_s());
    registered_as_.reset();
  }
  renewed_ = asked;
  if (registered_as_ == address) return absl::OkStatus();

  const std::string cluster = etcd_.Key(kClusterKey);
  const std::string new_id = RandomId().substr(0, kClusterIdLength);
  ZEROD_RETURN_IF_ERROR(
      etcd_.Commit(EtcdTransaction().IfCreatedAt(cluster, 0).Put(cluster, new_id)).status());
  ZEROD_ASSIGN_OR_RETURN(const EtcdClient::Reading id, etcd_.Get(cluster));
  if (!id.found || id.found->value().size() != kClusterIdLength) {
    return Refused(cluster, " is not zerod's; choose another --etcd-prefix");
  }
  cluster_id_ = id.found->value();
  ZEROD_RETURN_IF_ERROR(etcd_.Commit(EtcdTransaction().Put(key, address, lease_id_)).status());
  registered_as_ = address;
  return absl::OkStatus();
}

absl::Status Election::Round() {
  mutex_.Lock();
  const Role role = role_;
  const std::string address = address_;
  const bool is_watching = is_watching_;
  mutex_.Unlock();
  ZEROD_RETURN_IF_ERROR(Register(address));

  const std::string key = etcd_.Key(kLeaderKey);
  ZEROD_ASSIGN_OR_RETURN(EtcdClient::Reading leader, etcd_.Get(key));
  if (!leader.found) {
    EndLeadership(Unavailable("its key in etcd is gone"));
    SetLeader(std::nullopt);
  }
  if (!leader.found && role == Role::kCampaigning) {
    EtcdTransaction campaign;
    campaign.IfCreatedAt(key, 0).Put(key, address, lease_id_).Put(etcd_.Key(kSequenceKey), "0");
    ZEROD_RETURN_IF_ERROR(etcd_.Commit(campaign).status());
    ZEROD_ASSIGN_OR_RETURN(leader, etcd_.Get(key));
  }
  if (!is_watching) {
    watch_.reset();  // This also waits for its last callback.
    mutex_.Lock();
    is_watching_ = true;
    mutex_.Unlock();
    ZEROD_ASSIGN_OR_RETURN(watch_, etcd_.Watch(key, leader.revision, [this] {
      absl::MutexLock lock(&mutex_);
      is_watching_ = false;
      wakes_early_ = true;
    }));
  }
  return leader.found ? Follow(*leader.found, role) : absl::OkStatus();
}

absl::Status Election::Follow(const etcd::KeyValue& key, Role role) {
  const Leader leader{static_cast<uint64_t>(key.create_revision()), key.value(),
                      key.lease() == lease_id_};
  if (!leader.is_self || key.create_revision() != last_won_) {
    EndLeadership(Unavailable("there has been another election"));
  }
  if (!leader.is_self) {
    SetLeader(leader);
    return absl::OkStatus();
  }
  if (role == Role::kResigned) EndLeadership(Unavailable("it is stopping"));
  if (leads_ && !hooks_.is_leader()) EndLeadership(Unavailable("etcd has refused its records"));

  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> ids, etcd_.List(etcd_.Key(kDaemonsPrefix)));
  const std::set<std::string> registered(ids.begin(), ids.end());
  if (leads_) {
    hooks_.on_registered(registered);
    return absl::OkStatus();
  }
  // One election is never used for two leaderships, since the first one's writes may be in flight.
  const bool is_fresh = std::exchange(last_won_, key.create_revision()) != key.create_revision();
  absl::Status status;
  if (is_fresh && role == Role::kCampaigning) {
    status = hooks_.begin({std::make_unique<EtcdMetadata>(etcd_, last_won_), cluster_id_,
                           leader.election, registered});
    leads_ = status.ok();
  }
  if (leads_) {
    Log(LogLevel::kInfo, "elected as the coordinator");
    SetLeader(leader);
    return absl::OkStatus();
  }
  // If Begin has failed here, it would likely fail on the other daemons too, so there is no hurry.
  if (!status.ok()) absl::SleepFor(kPauseAfterFailure);
  status.Update(
      etcd_.Commit(EtcdTransaction().IfCreatedAt(key.key(), last_won_).Delete(key.key())).status());
  return status;
}

}  // namespace zerod::server
