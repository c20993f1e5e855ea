// How a job outlasts its daemons' restarts, and what is left of it when it loses its state.
//
// To suspend it, its trainers are sent away. That ends whatever was under way, as their loss would,
// and leaves every shard at one version. There the shards are parked, under a stamp of their own.
#include <algorithm>

#include "common/checkpoint/names.h"
#include "common/messages.h"
#include "common/status.h"
#include "server/coordinator/job.h"

namespace zerod::server {
namespace {

// For the first trainer to return, which notices only at the end of its step. The rest get one
// more.
constexpr int kLeasesOfGrace = 180;

}  // namespace

absl::StatusOr<std::unique_ptr<Job>> Job::Restore(const v1::StoredJob& stored, Leases leases,
                                                  Context context) {
  const v1::StoredJob::Parked& parked = stored.parked();
  JobSetup setup{.name = stored.name(),
                 .id = parked.stamp().job_id(),
                 .ephemeral = stored.ephemeral(),
                 .spec = parked.spec(),
                 .tier = parked.tier(),
                 .gpus = {parked.gpus().begin(), parked.gpus().end()},
                 .placement = parked.placement(),
                 .leases = leases,
                 .is_durable = true};
  ZEROD_ASSIGN_OR_RETURN(setup.layout, Layout::Create(parked.spec()));
  ZEROD_RETURN_IF_ERROR(ChunkOwners::Create(setup.layout, setup.placement).status());
  if (parked.shards_size() != parked.placement().daemons_size() ||
      parked.update_counts_size() != parked.spec().tensors_size()) {
    return Invalid("its parts do not fit each other");
  }
  for (const v1::StoredJob::Shard& shard : parked.shards()) {
    setup.shards.push_back(
        {.chunks = shard.chunks(), .size = shard.size(), .spared_bytes = shard.spared_bytes()});
  }
  std::unique_ptr<Job> job(new Job(std::move(setup), std::move(context)));
  job->record_ = {.stamp = parked.stamp(),
                  .progress = parked.progress(),
                  .update_counts = {parked.update_counts().begin(), parked.update_counts().end()}};
  job->membership_ = Membership(parked.last_member_id());
  job->has_weights_ = true;
  job->added_ = TensorSet(parked.unwritten());
  job->run_ = stored.run();
  job->checkpoint_ = stored.checkpoint();
  job->AwaitReturns(stored.trainers());
  job->phase_ = Phase::kSuspended;
  job->StoreRecord();
  return job;
}

absl::Status Job::CheckRun(const v1::Attach& attach) {
  if (!attach.run().empty()) {
    if (attach.run() == run_) return absl::OkStatus();
    return Refused("another launch has taken over job '", name(), "'");
  }
  if (membership_.empty() && !(attach.elastic() && returning_ > 0)) {
    run_ = context_.new_id();
    returning_ = 0;
  }
  return absl::OkStatus();
}

void Job::AwaitReturns(uint32_t trainers) {
  returning_ = std::max(returning_, trainers);
  grace_ = kLeasesOfGrace * setup_.leases.lease;
}

void Job::Suspend(PeerId daemon, const absl::Status& why) {
  stopping_.insert(daemon);
  if (!has_weights_) return End(why);
  if (phase_ == Phase::kSuspended) return;
  AwaitReturns(membership_.members().size());
  for (const Trainer* trainer : std::vector(membership_.members())) {
    outbox_.ended.emplace_back(trainer->peer, why);
    membership_.Erase(trainer->peer);
  }
  readers_.EndSnapshots(why);
  if (AbortMove(why)) should_reconsider_ = true;
  Advance();
}

void Job::Park() {
  RaiseStamp();
  v1::DaemonCommand command;
  command.set_park(true);
  AskShards(std::move(command));
  outbox_.Note(LogLevel::kInfo, "job '", name(), "' is suspended at step ",
               record_.progress.step());
  Enter(Phase::kSuspended);
}

bool Job::IsParked(bool all) const {
  return ended() || (phase_ == Phase::kSuspended && (!all || awaited_shards_.empty()));
}

bool Job::Resume() {
  if (!stopping_.empty() || ShardOn(0)) return false;
  awaited_shards_.clear();
  RaiseStamp();
  SendRoster();
  outbox_.Note(LogLevel::kInfo, "job '", name(), "' goes on from step ", record_.progress.step());
  Enter(Phase::kGathering);
  return true;
}

bool Job::Greet(PeerId daemon, const v1::Hello& hello) {
  for (int shard = 0; shard < setup_.placement.daemons_size() && !ended(); ++shard) {
    v1::Endpoint& endpoint = *setup_.placement.mutable_daemons(shard);
    if (endpoint.daemon_id() != hello.endpoint().daemon_id()) continue;
    const auto is_its = [&](const v1::Stamp& stamp) { return SameStamp(stamp, record_.stamp); };
    if (std::ranges::none_of(hello.parked(), is_its) ||
        setup_.shards[shard].size.gpu_bytes_size() > hello.endpoint().gpus_size()) {
      LoseState(Unavailable(setup_.DaemonName(shard), " came back without its part of job '",
                            name(), "'"));
      return false;
    }
    endpoint = hello.endpoint();
    endpoint.set_host(hello.host());
    setup_.shards[shard].daemon = daemon;
    setup_.shards[shard].checkpoint_roots.assign(hello.checkpoint_roots().begin(),
                                                 hello.checkpoint_roots().end());
    return true;
  }
  return false;
}

void Job::LoseDaemon(PeerId daemon, const std::string& loss, bool may_return) {
  if (ended()) return;
  stopping_.erase(daemon);
  if (const std::optional<size_t> shard = ShardOn(daemon)) {
    if (phase_ != Phase::kSuspended || !may_return) {
      return LoseState(Unavailable(loss, ", and with it a part of job '", name(), "'"));
    }
    setup_.shards[*shard].daemon = 0;
    awaited_shards_.erase(*shard);
  } else if (LoseTaker(daemon, Unavailable(loss))) {
    should_reconsider_ = true;
  }
  Advance();
}

void Job::LoseState(const absl::Status& why) {
  if (!has_weights_) return End(why);
  if (checkpoint_.empty()) {
    return End(Fail(why.code(), why.message(), "; it has no checkpoint to go back to"));
  }
  remains_ = Record();
  remains_->clear_parked();
  outbox_.records.emplace_back(name(), remains_);
  End(Unavailable(why.message(), "; it goes back to ", checkpoint_));
}

v1::StoredJob Job::Record() const {
  v1::StoredJob stored;
  stored.set_name(name());
  stored.set_ephemeral(setup_.ephemeral);
  stored.set_run(run_);
  *stored.mutable_owner() = owner();
  stored.set_checkpoint(checkpoint_);
  stored.set_trainers(std::max<size_t>(returning_, membership_.members().size()));
  if (phase_ != Phase::kSuspended) return stored;
  v1::StoredJob::Parked& parked = *stored.mutable_parked();
  *parked.mutable_stamp() = record_.stamp;
  *parked.mutable_spec() = setup_.spec;
  parked.set_tier(setup_.tier);
  parked.mutable_gpus()->Add(setup_.gpus.begin(), setup_.gpus.end());
  *parked.mutable_placement() = setup_.placement;
  for (const JobSetup::Shard& shard : setup_.shards) {
    v1::StoredJob::Shard& out = *parked.add_shards();
    out.set_chunks(shard.chunks);
    *out.mutable_size() = shard.size;
    out.set_spared_bytes(shard.spared_bytes);
  }
  *parked.mutable_progress() = record_.progress;
  parked.mutable_update_counts()->Add(record_.update_counts.begin(), record_.update_counts.end());
  *parked.mutable_unwritten() = added_.ToProto();
  parked.set_last_member_id(membership_.last_member_id());
  return stored;
}

void Job::StoreRecord() {
  // Scripts move or remove what they save themselves, so the periodic directory goes first.
  const auto is_periodic = [&](const std::string& path) {
    return periodic_save_ && checkpoint::IsUnder(path, periodic_save_->directory());
  };
  std::optional<std::string> path = readers_.TakeRestorable();
  if (path && (is_periodic(*path) || !is_periodic(checkpoint_))) checkpoint_ = *std::move(path);
  if (!has_weights_) return;
  const std::string gist = absl::StrCat(run_, " ", checkpoint_, " ",
                                        phase_ == Phase::kSuspended ? record_.stamp.attempt() : 0);
  if (std::exchange(stored_, gist) != gist) outbox_.records.emplace_back(name(), Record());
}

}  // namespace zerod::server
