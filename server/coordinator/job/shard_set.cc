#include "server/coordinator/job/shard_set.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "common/messages.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/coordinator/placement/copies.h"

namespace zerod::server {
namespace {

struct HeldShard {
  v1::Stamp stamp;
  bool is_live = false;  // Otherwise it is parked.
};

std::optional<HeldShard> HeldShardOf(const v1::Hello& hello, const std::string& job_id) {
  for (const auto* stamps : {&hello.live(), &hello.parked()}) {
    const auto stamp = std::ranges::find(*stamps, job_id, &v1::Stamp::job_id);
    if (stamp != stamps->end()) return HeldShard{*stamp, stamps == &hello.live()};
  }
  return std::nullopt;
}

}  // namespace

ShardSet::ShardSet(JobSetup setup, Journal journal, const JobState& state, Outbox& outbox)
    : state_(state), outbox_(outbox), journal_(std::move(journal)) {
  Replace(std::move(setup));
}

void ShardSet::AddNeeds(const v1::Attach& attach) {
  for (const std::string& feature : attach.needs()) {
    if (std::ranges::count(setup_.needs, feature) == 0) setup_.needs.push_back(feature);
  }
}

bool ShardSet::SetGpuLimits(v1::GpuLimits limits) {
  std::swap(setup_.gpu_limits, limits);
  return !google::protobuf::util::MessageDifferencer::Equals(limits, setup_.gpu_limits);
}

void ShardSet::Replace(JobSetup next) {
  setup_ = std::move(next);
  setup_.spec.clear_description();  // The JobState has it.
  ++generation_;
}

v1::DaemonCommand& ShardSet::To(PeerId daemon) {
  v1::DaemonCommand& command = outbox_.To(daemon);
  *command.mutable_stamp() = state_.stamp;
  return command;
}

void ShardSet::Tell(v1::DaemonCommand command) {
  *command.mutable_stamp() = state_.stamp;
  command.set_is_unchanged(IsUnchangedOnRecord());
  const Command alike{.shared = std::make_shared<v1::DaemonCommand>(std::move(command))};
  for (const JobSetup::Shard& shard : setup_.shards) {
    if (shard.daemon != 0) outbox_.to_daemons.emplace_back(shard.daemon, alike);
  }
}

void ShardSet::Announce(v1::DaemonCommand command) {
  if (setup_.is_journaled) {
    *command.mutable_stamp() = state_.stamp;
    command.set_confirm(true);
    journal_.Add(command, setup_.placement);
    for (size_t shard = 0; shard < setup_.shards.size(); ++shard) {
      if (setup_.shards[shard].is_lost) journal_.StopAwaiting(setup_.DaemonId(shard));
    }
  } else {
    journal_.NoteChange(state_.stamp);
  }
  Tell(std::move(command));
}

void ShardSet::Confirm(size_t shard, const v1::Stamp& stamp) {
  journal_.Confirm(setup_.DaemonId(shard), stamp);
}

void ShardSet::Create(const JobSetup& next, const std::set<PeerId>& daemons,
                      v1::CreateShard create) {
  *create.mutable_spec() = next.spec;
  *create.mutable_placement() = next.placement;
  create.set_job(next.name);
  create.set_lease_s(absl::ToDoubleSeconds(next.leases.lease));
  create.set_tier(next.tier);
  create.set_is_journaled(next.is_journaled);
  create.set_ephemeral(next.ephemeral);
  const auto shared = std::make_shared<v1::DaemonCommand>();
  *shared->mutable_stamp() = state_.stamp;
  *shared->mutable_create_shard() = std::move(create);
  for (uint32_t shard = 0; shard < next.shards.size(); ++shard) {
    if (!daemons.contains(next.shards[shard].daemon)) continue;
    Command command{.shared = shared};
    command.own.mutable_create_shard()->set_daemon(shard);
    outbox_.to_daemons.emplace_back(next.shards[shard].daemon, std::move(command));
  }
}

void ShardSet::AwaitAll() {
  for (size_t shard = 0; shard < setup_.shards.size(); ++shard) {
    if (!setup_.shards[shard].is_lost) awaited_.insert(shard);
  }
}

void ShardSet::Park() {
  journal_.NoteParked();
  v1::DaemonCommand command;
  command.set_park(true);
  Tell(std::move(command));
  AwaitAll();
}

void ShardSet::MarkAbsent(size_t shard) {
  setup_.shards[shard].daemon = 0;
  awaited_.erase(shard);
}

std::vector<size_t> ShardSet::Absent() const {
  std::vector<size_t> absent;
  for (size_t shard = 0; shard < setup_.shards.size(); ++shard) {
    if (setup_.shards[shard].daemon == 0 && !setup_.shards[shard].is_lost) absent.push_back(shard);
  }
  return absent;
}

std::optional<uint64_t> ShardSet::StepAheadOfRecord(const v1::Hello& hello) const {
  const std::optional<HeldShard> held = HeldShardOf(hello, setup_.id);
  if (!held || held->stamp.step() <= state_.progress.step()) return std::nullopt;
  // The shard may only have missed the load of an earlier step's checkpoint.
  if (IsBefore(held->stamp, journal_.last_change())) return std::nullopt;
  return held->stamp.step();
}

bool ShardSet::TakeBack(size_t shard, PeerId daemon, const v1::Hello& hello) {
  const std::optional<HeldShard> held = HeldShardOf(hello, setup_.id);
  if (!held || IsBefore(state_.stamp, held->stamp)) return false;
  const bool is_parked_here = !held->is_live && SameStamp(held->stamp, state_.stamp);
  const Journal::ShardState shard_state = journal_.Classify(held->stamp, held->is_live);
  if ((shard_state == Journal::ShardState::kOutdated && !is_parked_here) ||
      setup_.shards[shard].size.gpu_bytes_size() > hello.endpoint().gpus_size()) {
    return false;
  }
  v1::Endpoint& endpoint = *setup_.placement.mutable_daemons(static_cast<int>(shard));
  endpoint = hello.endpoint();
  endpoint.set_host(hello.host());
  setup_.shards[shard].daemon = daemon;
  setup_.shards[shard].checkpoint_roots.assign(hello.checkpoint_roots().begin(),
                                               hello.checkpoint_roots().end());
  const bool lacks_pending = shard_state == Journal::ShardState::kLacksPending;
  if (lacks_pending) {
    outbox_.To(daemon) = *journal_.pending();
  } else {
    journal_.StopAwaiting(setup_.DaemonId(shard));
  }
  const bool has_file = std::ranges::count(hello.saved_jobs(), setup_.id) > 0;
  journal_.NoteSaved(setup_.DaemonId(shard), has_file && !lacks_pending && IsUnchangedOnRecord());
  if (!is_parked_here) {
    v1::DaemonCommand& command = To(daemon);
    command.set_park(true);
    command.set_is_unchanged(IsUnchangedOnRecord());
    awaited_.insert(shard);
  }
  return true;
}

bool ShardSet::HasLost() const {
  return std::ranges::any_of(setup_.shards, &JobSetup::Shard::is_lost);
}

bool ShardSet::CanSpare(size_t shard) {
  const bool was_lost = std::exchange(setup_.shards[shard].is_lost, true);
  const bool is_covered = FewestCopies(setup_) > 0;
  setup_.shards[shard].is_lost = was_lost;
  return state_.has_weights && is_covered;
}

void ShardSet::MarkLost(size_t shard) {
  if (const PeerId daemon = setup_.shards[shard].daemon; daemon != 0)
    To(daemon).mutable_drop_shard();
  MarkAbsent(shard);
  setup_.shards[shard].is_lost = true;
  ++generation_;
  ++failovers_;
  unfilled_.clear();
  journal_.StopAwaiting(setup_.DaemonId(shard));
}

void ShardSet::Regroup(v1::DaemonCommand roster) {
  if (HasLost()) setup_ = WithoutLost(std::move(setup_));
  ++generation_;  // Daemons that have restarted may have other addresses.
  AssignRoles();
  roster.set_confirm(setup_.is_journaled);
  if (setup_.is_journaled) journal_.AwaitUnparking(state_.stamp, setup_.placement);
  Tell(std::move(roster));
}

void ShardSet::AssignRoles() {
  if (setup_.replicas() == 1) return;
  roles_stamp_ = state_.stamp;
  unfilled_.clear();
  for (const v1::Placement::Range& range : setup_.placement.ranges()) {
    unfilled_.insert(range.filling().begin(), range.filling().end());
  }
  for (uint32_t shard = 0; shard < setup_.shards.size(); ++shard) {
    if (setup_.shards[shard].is_lost) continue;
    v1::AssignRoles& roles = *To(setup_.shards[shard].daemon).mutable_assign_roles();
    *roles.mutable_placement() = setup_.placement;
    roles.set_daemon(shard);
  }
  if (HasLost()) unfilled_.clear();
}

bool ShardSet::OnFilled(size_t shard, const v1::Stamp& stamp) {
  if (!SameStamp(stamp, roles_stamp_) || unfilled_.erase(shard) == 0 || is_filling()) return false;
  FinishFill(setup_.placement);
  ++generation_;
  AssignRoles();
  outbox_.Note(LogLevel::kInfo, "job '", setup_.name,
               "': its new copies are whole, and each chunk has ", FewestCopies(setup_));
  return true;
}

void ShardSet::Describe(v1::JobStatus& status) const {
  status.set_replicas(setup_.replicas());
  status.set_copies(FewestCopies(setup_, /*must_be_present=*/true));
  status.set_failovers(failovers_);
  for (size_t index = 0; index < setup_.shards.size(); ++index) {
    const JobSetup::Shard& shard = setup_.shards[index];
    v1::ShardStatus& row = *status.add_shards();
    row.set_daemon_id(setup_.DaemonId(index));
    for (const uint64_t bytes : shard.size.gpu_bytes()) row.set_gpu_bytes(row.gpu_bytes() + bytes);
    row.set_tier(setup_.tier == v1::TIER_NVME ? "nvme" : row.gpu_bytes() > 0 ? "gpu" : "cpu");
    row.set_chunks(shard.chunks);
    row.set_bytes(shard.size.memory_bytes());
    row.set_disk_bytes(shard.size.disk_bytes());
  }
  for (const v1::Placement::Range& range : setup_.placement.ranges()) {
    for (const auto* list : {&range.backups(), &range.filling()}) {
      for (const uint32_t index : *list) {
        v1::ShardStatus& row = *status.mutable_shards(static_cast<int>(index));
        row.set_backup_chunks(row.backup_chunks() + range.chunks());
        if (list == &range.filling()) row.set_filling_chunks(row.filling_chunks() + range.chunks());
      }
    }
  }
}

}  // namespace zerod::server
