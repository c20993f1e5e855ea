// The cluster's daemons: how they join, are drained, stop and are lost, and what room they have.
#include <algorithm>
#include <set>

#include "common/address.h"
#include "common/checkpoint/names.h"
#include "common/footprint.h"
#include "common/messages.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"
#include "server/coordinator/cluster.h"
#include "server/coordinator/placement/gpu_limits.h"

namespace zerod::server {
namespace {

// Within this time of etcd's return, every daemon that can reach it has registered again.
constexpr absl::Duration kTimeToRegister = absl::Seconds(1);

v1::Hello WithoutShards(v1::Hello hello) {
  hello.clear_parked();
  hello.clear_live();
  return hello;
}

bool HasFailed(const v1::Hello& hello, uint32_t gpu) {
  return std::ranges::count(hello.failed_gpus(), gpu) > 0;
}

}  // namespace

v1::DaemonStatus DescribeDaemon(const v1::Hello& hello) {
  v1::DaemonStatus row;
  row.set_id(hello.endpoint().daemon_id());
  row.set_address(hello.endpoint().address());
  row.set_is_coordinator(hello.endpoint().is_coordinator() || hello.is_elected());
  row.set_host(hello.host());
  row.set_pid(hello.pid());
  row.set_memory_budget_bytes(hello.memory_budget_bytes());
  row.set_threads(hello.threads());
  row.set_simd_target(hello.simd_target());
  row.set_version(hello.version());
  row.set_metrics_address(hello.metrics_address());
  for (const v1::Gpu& gpu : hello.endpoint().gpus()) {
    const bool has_failed = HasFailed(hello, row.gpus_size());
    v1::GpuStatus& card = *row.add_gpus();
    card.set_has_failed(has_failed);
    card.set_uuid(gpu.uuid());
    card.set_model(gpu.model());
    card.set_budget_bytes(gpu.budget_bytes());
  }
  return row;
}

bool Cluster::AwaitsDaemons() const {
  if (age_ >= leases_.lease) return false;
  std::set<std::string> missing = registered_;
  for (const auto& [peer, daemon] : daemons_) missing.erase(daemon.hello.endpoint().daemon_id());
  return !missing.empty();
}

void Cluster::OnDaemon(PeerId peer, const v1::DaemonMessage& message) {
  absl::Status status = Refused("the first message must be Hello");
  if (daemons_.contains(peer)) {
    status = Hear(peer, message);
  } else if (message.has_hello()) {
    status = Greet(peer, message.hello());
  }
  if (!status.ok()) Lose(peer, status);
}

absl::Status Cluster::Greet(PeerId peer, const v1::Hello& hello) {
  const v1::Endpoint& endpoint = hello.endpoint();
  ZEROD_RETURN_IF_ERROR(CheckProtocol("the joining daemon", hello.protocol_version(),
                                      hello.version(), "the coordinator"));
  if (hello.has_tokens() && strangers_.at(peer).caller.name.empty()) {
    return Refused("this daemon has a --token-file, and the coordinator none; give all the same");
  }
  for (const std::string* text : {&hello.version(), &hello.metrics_address()}) {
    if (!text->empty()) ZEROD_RETURN_IF_ERROR(CheckName("a daemon's description", *text));
  }
  ZEROD_RETURN_IF_ERROR(CheckName("the daemon's id", endpoint.daemon_id()));
  ZEROD_RETURN_IF_ERROR(CheckName("the daemon's address", endpoint.address()));
  ZEROD_RETURN_IF_ERROR(CheckName("the host's name", hello.host()));
  ZEROD_RETURN_IF_ERROR(CheckName("the SIMD target", hello.simd_target()));
  ZEROD_RETURN_IF_ERROR(Address::Parse(endpoint.address()).status());
  if (static_cast<size_t>(endpoint.gpus_size()) > kMaxGpus) return Invalid("too many GPUs");
  for (const v1::Gpu& gpu : endpoint.gpus()) {
    ZEROD_RETURN_IF_ERROR(CheckName("a GPU's UUID", gpu.uuid()));
    ZEROD_RETURN_IF_ERROR(CheckName("a GPU's model", gpu.model()));
  }
  for (const std::string& root : hello.checkpoint_roots()) {
    ZEROD_RETURN_IF_ERROR(checkpoint::CheckDirectory(root));
  }
  if (is_stopping_) return Unavailable("the coordinator is stopping");
  if ((hello.election() == 0) != (options_.election == 0)) {
    return Refused("either every daemon of a cluster has --etcd, or none");
  }
  if (hello.election() != options_.election) return Unavailable("there has been another election");
  ZEROD_RETURN_IF_ERROR(
      recovery_.CheckShards(hello, /*may_inherit=*/is_durable_ && jobs_.empty() && lost_.empty()));
  const auto earlier = std::find_if(daemons_.begin(), daemons_.end(), [&](const auto& entry) {
    return entry.second.hello.endpoint().daemon_id() == endpoint.daemon_id();
  });
  if (earlier == daemons_.end() && daemons_.size() >= kMaxDaemons) {
    return Fail(absl::StatusCode::kResourceExhausted, "a cluster has at most ", kMaxDaemons,
                " daemons");
  }
  if (earlier != daemons_.end()) Lose(earlier->first, absl::AbortedError("it joined again"));
  ZEROD_ASSIGN_OR_RETURN(const bool has_asked, RecoverRecords(peer, hello));
  if (has_asked) return absl::OkStatus();
  strangers_.erase(peer);
  daemons_[peer].hello = hello;
  daemons_[peer].hello.clear_record();
  daemons_[peer].is_draining = hello.is_draining();
  outbox_.To(peer).mutable_welcome();
  outbox_.Note(LogLevel::kInfo, "daemon ", endpoint.address(), " joined with ",
               FormatBytes(hello.memory_budget_bytes()));
  std::vector<v1::Stamp> held(hello.parked().begin(), hello.parked().end());
  held.insert(held.end(), hello.live().begin(), hello.live().end());
  const auto lacks_record = [&](const v1::Stamp& stamp) {
    return std::ranges::none_of(hello.records(), [&](const v1::RecordSummary& copy) {
      return copy.stamp().job_id() == stamp.job_id();
    });
  };
  std::set<std::string> claimed;
  for (const v1::Stamp& stamp : held) {
    const auto job = jobs_.find(stamp.job_id());
    if (job == jobs_.end()) continue;
    // This shard is of a move that a restored etcd knows nothing of. It counts as missing, so that
    // the other daemons have time to bring the newer record.
    if (options_.history && lacks_record(stamp) &&
        IsBefore(job->second->WholeRecord().parked().stamp(), stamp)) {
      continue;
    }
    if (job->second->Greet(peer, hello)) claimed.insert(job->first);
  }
  newcomers_.insert(peer);
  CountMissingShards();
  for (const v1::Stamp& stamp : held) {
    const bool is_in_doubt =
        recovery_.has_damage() && !jobs_.contains(stamp.job_id()) && lacks_record(stamp);
    if (claimed.contains(stamp.job_id()) || is_in_doubt) continue;
    v1::DaemonCommand& drop = outbox_.To(peer);
    drop.mutable_stamp()->set_job_id(stamp.job_id());
    drop.mutable_drop_shard();
  }
  for (const auto& [id, job] : jobs_) job->Reconsider();
  return absl::OkStatus();
}

void Cluster::CountMissingShards() {
  if (options_.history && (AwaitsDaemons() || age_ < kTimeToRegister)) return;
  for (const PeerId peer : std::exchange(newcomers_, {})) {
    const auto daemon = daemons_.find(peer);
    if (daemon == daemons_.end()) continue;
    const v1::Hello hello = WithoutShards(daemon->second.hello);
    for (const auto& [id, job] : jobs_) job->Greet(peer, hello);
  }
}

absl::StatusOr<bool> Cluster::RecoverRecords(PeerId peer, const v1::Hello& hello) {
  v1::StoredJob brought;
  if (!brought.ParseFromString(hello.record())) return Invalid("its copy of a record is damaged");
  for (const v1::RecordSummary& copy : hello.records()) {
    ZEROD_RETURN_IF_ERROR(CheckName("a job's name", copy.job()));
    ZEROD_ASSIGN_OR_RETURN(const RecordRecovery::Wanted wanted, WantedOf(copy));
    if (!wanted) continue;
    if (brought.name() == copy.job() &&
        brought.parked().stamp().job_id() == copy.stamp().job_id()) {
      ZEROD_RETURN_IF_ERROR(Annotate(Adopt(std::exchange(brought, {}), copy),
                                     "its copy of the record of job '" + copy.job() + "'"));
      continue;
    }
    v1::DaemonCommand& request = outbox_.To(peer);
    request.mutable_stamp()->set_job_id(copy.stamp().job_id());
    request.set_wanted_record(*wanted);
    strangers_.at(peer).silent = absl::ZeroDuration();
    return true;
  }
  return false;
}

absl::StatusOr<RecordRecovery::Wanted> Cluster::WantedOf(const v1::RecordSummary& copy) const {
  if (const auto same = jobs_.find(copy.stamp().job_id()); same != jobs_.end()) {
    const Job& job = *same->second;
    if (job.ended() || !job.IsParked(/*all=*/false) || job.name() != copy.job())
      return std::nullopt;
    return RecordRecovery::Compare(copy, job.WholeRecord(), job.has_trained());
  }
  const Job* const namesake = FindJob(copy.job());
  if (!is_durable_ || !recovery_.IsMissing(copy, namesake != nullptr)) return std::nullopt;
  const auto holds_it = [&](const auto& daemon) { return namesake->BytesOn(daemon.first) > 0; };
  if (namesake == nullptr || std::ranges::none_of(daemons_, holds_it)) {
    return v1::RecordCopy::KIND_WHOLE;
  }
  return Refused(
      "this daemon holds step ", copy.stamp().step(), " of a job '", copy.job(),
      "' whose record was lost, and another job has that name now; delete that one, or "
      "give this one up by removing *.shard from the state directory and starting again");
}

absl::Status Cluster::Adopt(v1::StoredJob record, const v1::RecordSummary& copy) {
  const std::string& id = copy.stamp().job_id();
  const Job* const old = FindJob(copy.job());
  // Those of its daemons that have come back are parked under its stamp, in its state.
  std::optional<v1::Stamp> parked;
  if (old != nullptr && old->id() == id) {
    v1::StoredJob whole = old->WholeRecord();
    const v1::RecordSummary before = Summarize(whole);
    if (SameStamp(before.last_change(), Summarize(record).last_change())) parked = before.stamp();
    Supersede(whole, std::move(record));
    record = std::move(whole);
    v1::Stamp& stamp = *record.mutable_parked()->mutable_stamp();
    stamp.set_term(std::max(stamp.term(), before.stamp().term()));
    stamp.set_attempt(std::max(stamp.attempt(), before.stamp().attempt()));
  }
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<Job> job, Job::Restore(record, leases_, JobContext()));
  if (!parked) {
    outbox_.Note(LogLevel::kWarning, "job '", copy.job(), "' is taken up at step ",
                 record.parked().progress().step(), " from a daemon's copy of its record");
  }
  for (const auto& [peer, daemon] : daemons_) {
    const bool had_it = old != nullptr && old->BytesOn(peer) > 0;
    newcomers_.insert(peer);
    if (!had_it) continue;
    v1::Hello hello = WithoutShards(daemon.hello);
    if (parked) *hello.add_parked() = *parked;
    if (parked && job->Greet(peer, hello)) continue;
    v1::DaemonCommand& drop = outbox_.To(peer);
    drop.mutable_stamp()->set_job_id(old->id());
    drop.mutable_drop_shard();
  }
  for (const auto& [peer, its_job] : job_of_) {
    if (its_job != old) continue;
    // On this code a trainer attaches again at once.
    const auto code =
        old->IsReader(peer) ? absl::StatusCode::kUnavailable : absl::StatusCode::kAlreadyExists;
    outbox_.ended.emplace_back(peer, Fail(code, "the job's record has just been replaced"));
  }
  if (old != nullptr) jobs_.erase(std::string(old->id()));
  recovery_.NoteJob(id, &copy);
  recovery_.NoteWrite(copy.job());
  jobs_[id] = std::move(job);
  return absl::OkStatus();
}

absl::Status Cluster::Hear(PeerId peer, const v1::DaemonMessage& message) {
  Daemon& daemon = daemons_.at(peer);
  daemon.silent = absl::ZeroDuration();
  if (message.has_usage()) {
    daemon.used_bytes = message.usage().memory_used_bytes();
    *daemon.hello.mutable_failed_gpus() = message.usage().failed_gpus();
    return absl::OkStatus();
  }
  if (message.has_stopping()) {
    daemon.is_stopping = true;
    const bool is_coordinator = daemon.hello.endpoint().is_coordinator();
    is_stopping_ |= is_coordinator;
    constexpr double kLongestPatienceS = 1e6;
    const double patience_s = message.patience_s();
    for (const auto& [id, job] : jobs_) {
      Departure departure{
          .daemon = peer,
          .why = Unavailable("daemon ", daemon.hello.endpoint().address(), " is stopping"),
          .patience = absl::Seconds(patience_s > 0 ? std::min(patience_s, kLongestPatienceS) : 0),
          .resigns = daemon.hello.is_elected()};
      // No daemon is peer 0, so then the job never resumes.
      if (is_coordinator || job->BytesOn(peer) > 0) departure.awaited = is_coordinator ? 0 : peer;
      if (departure.awaited || departure.resigns) job->Suspend(std::move(departure));
    }
    return absl::OkStatus();
  }
  if (!message.has_parked() && !message.has_shard_created() && !message.has_measurement() &&
      !message.has_tensor_norms() && !message.has_shard_lost() && !message.has_snapshot() &&
      !message.has_confirmed() && !message.has_filled()) {
    return Invalid("the message is empty, unknown, or a second Hello");
  }
  const auto job = jobs_.find(message.stamp().job_id());
  return job == jobs_.end() ? absl::OkStatus() : job->second->OnDaemon(peer, message);
}

void Cluster::LoseDaemon(PeerId peer, const absl::Status& why) {
  const Daemon daemon = std::move(daemons_.extract(peer).mapped());
  const std::string name = "daemon " + daemon.hello.endpoint().address();
  const std::string loss = absl::StrCat(name, " was lost (", why.message(), ")");
  outbox_.Note(LogLevel::kInfo, why.ok() ? name + " has stopped" : loss);
  for (const auto& [id, job] : jobs_) {
    job->LoseDaemon(peer, loss, daemon.hello.has_state_directory() || is_stopping_);
  }
}

void Cluster::LetDaemonsGo() {
  std::vector<PeerId> done;
  for (const auto& [peer, daemon] : daemons_) {
    if (!daemon.is_stopping) continue;
    // Nobody else would tell the other daemons to keep their shards.
    const bool all = daemon.hello.endpoint().is_coordinator();
    const auto is_ready = [&, peer = peer](const auto& job) {
      if (job.second->HoldsUp(peer)) return false;
      return job.second->IsParked(all) || (!all && job.second->BytesOn(peer) == 0);
    };
    if (std::ranges::all_of(jobs_, is_ready)) done.push_back(peer);
  }
  for (const PeerId peer : done) Lose(peer, absl::OkStatus());
}

absl::StatusOr<v1::DrainReply> Cluster::Drain(const v1::DrainRequest& request) {
  ZEROD_RETURN_IF_ERROR(CheckName("the daemon", request.daemon()));
  const auto found = std::ranges::find_if(daemons_, [&](const auto& entry) {
    const v1::Endpoint& endpoint = entry.second.hello.endpoint();
    return endpoint.address() == request.daemon() || endpoint.daemon_id() == request.daemon();
  });
  if (found == daemons_.end()) {
    return Fail(absl::StatusCode::kNotFound, "no daemon has the address or id '", request.daemon(),
                "'");
  }
  const bool is_news = !std::exchange(found->second.is_draining, true);
  if (is_news) outbox_.To(found->first).mutable_ping()->set_is_draining(true);
  v1::DrainReply reply;
  for (const auto& [id, job] : jobs_) {
    if (job->BytesOn(found->first) == 0) continue;
    absl::Status error = job->TakeMoveError();
    if (!is_news && !error.ok()) {
      found->second.is_draining = false;
      outbox_.To(found->first).mutable_ping()->set_is_draining(false);
      return error;
    }
    if (is_news || !job->IsMoving()) job->Reconsider();
    job->MoveIfUntrained();
    reply.add_jobs(job->name());
  }
  return reply;
}

std::vector<Candidate> Cluster::OffersFor(const JobSetup& job) const {
  std::vector<Candidate> offers;
  for (const auto& [peer, daemon] : daemons_) {
    const v1::Hello& hello = daemon.hello;
    if (daemon.is_stopping || (job.tier == v1::TIER_NVME && hello.nvme_directories() == 0))
      continue;
    const auto has = [&](const std::string& need) {
      return std::ranges::count(hello.features(), need) > 0;
    };
    if (!std::ranges::all_of(job.needs, has)) continue;
    Room room = RoomOn(peer);
    KeepUsableGpus(job, peer, hello.endpoint(), room);
    offers.push_back({peer,
                      hello.endpoint(),
                      {hello.checkpoint_roots().begin(), hello.checkpoint_roots().end()},
                      room.memory_bytes,
                      ShardOverheadBytes(job.layout, job.tier, hello.memory_budget_bytes(),
                                         hello.nvme_directories()),
                      daemon.is_draining,
                      std::move(room.gpu_bytes)});
    Candidate& offer = offers.back();
    offer.endpoint.set_host(hello.host());
    offer.boot_id = hello.boot_id();
    if (!hello.has_nccl()) continue;
    offer.nccl = {hello.nccl().version(), hello.nccl().host_id()};
    for (int gpu = 0; gpu < hello.endpoint().gpus_size(); ++gpu) {
      if (!HasFailed(hello, gpu)) offer.nccl->gpus.push_back(hello.endpoint().gpus(gpu).uuid());
    }
  }
  return offers;
}

absl::Status Cluster::CheckFeatures(const v1::Attach& attach) const {
  for (const std::string& feature : attach.needs()) {
    for (const auto& [peer, daemon] : daemons_) {
      const v1::Hello& hello = daemon.hello;
      if (std::ranges::count(hello.features(), feature) > 0) continue;
      return Refused("the job needs the feature '", feature, "', which daemon ",
                     hello.endpoint().address(), " (zerod ", hello.version(),
                     ") lacks; upgrade the daemons");
    }
  }
  return absl::OkStatus();
}

Room Cluster::RoomOn(PeerId daemon) const {
  const v1::Hello& hello = daemons_.at(daemon).hello;
  Room room{.memory_bytes = hello.memory_budget_bytes(), .gpu_bytes = UsedGpuBytes(daemon)};
  for (const auto& [id, job] : jobs_) {
    room.memory_bytes -= std::min(room.memory_bytes, job->BytesOn(daemon));
  }
  for (int gpu = 0; gpu < hello.endpoint().gpus_size(); ++gpu) {
    const uint64_t budget = HasFailed(hello, gpu) ? 0 : hello.endpoint().gpus(gpu).budget_bytes();
    room.gpu_bytes[gpu] = budget - std::min(budget, GpuBuffersBytes(budget) + room.gpu_bytes[gpu]);
  }
  return room;
}

std::vector<uint64_t> Cluster::UsedGpuBytes(PeerId daemon) const {
  std::vector<uint64_t> bytes(daemons_.at(daemon).hello.endpoint().gpus_size());
  for (const auto& [id, job] : jobs_) job->AddGpuBytesOn(daemon, bytes);
  return bytes;
}

}  // namespace zerod::server
