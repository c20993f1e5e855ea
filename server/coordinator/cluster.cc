#include "server/coordinator/cluster.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "common/footprint.h"
#include "common/messages.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/placement/copies.h"
#include "server/coordinator/placement/planner.h"

namespace zerod::server {

Cluster::Cluster(Leases leases, NewId new_id, bool is_durable, std::string id,
                 ClusterOptions options)
    : id_(std::move(id)),
      max_jobs_(options.max_jobs),
      election_(options.election),
      context_{
          .leases = leases,
          .is_durable = is_durable,
          .failed_launches = failed_launches_,
          .outbox = outbox_,
          .new_id = std::move(new_id),
          .room_on = [this](PeerId daemon) { return daemons_.RoomOn(daemon); },
          .candidates_for = [this](const JobSetup& job) { return daemons_.CandidatesFor(job); },
          .now = std::move(options.now),
          .is_registered =
              [this](const std::string& daemon_id) {
                return election_ == 0 ? std::nullopt : takeover_.IsRegistered(daemon_id);
              }},
      records_(id_, std::move(options.damaged), std::move(options.history)) {}

void Cluster::OnOpened(PeerId peer, const Caller& caller) { unidentified_[peer] = {caller}; }

void Cluster::OnTrainer(PeerId peer, const v1::TrainerMessage& message) {
  if (Job* const job = jobs_.Of(peer)) return job->OnTrainer(peer, message);
  const absl::Status status = message.has_attach() ? Attach(peer, message.attach())
                                                   : Refused("the first message must be Attach");
  if (status.ok()) return;
  outbox_.Note(LogLevel::kWarning, "refused a trainer: ", status.message());
  outbox_.ended.emplace_back(peer, status);
}

absl::Status Cluster::Attach(PeerId peer, const v1::Attach& attach) {
  ZEROD_RETURN_IF_ERROR(CheckAttach(attach));
  const Caller& caller = unidentified_.at(peer).caller;
  ZEROD_RETURN_IF_ERROR(jobs_.CheckOwner(attach.job(), caller));
  ZEROD_RETURN_IF_ERROR(daemons_.CheckFeatures(attach));
  Job* job = jobs_.Named(attach.job());
  if (job != nullptr) job->ExpireLapsed();
  // A stop may be waiting for a step, and that step for a trainer that resumes it.
  if (is_stopping_ && !attach.has_resumes()) return Unavailable("it is stopping");
  const bool is_new = attach.cohort().empty();
  if (is_new) ZEROD_RETURN_IF_ERROR(failed_launches_.Check(caller, attach));
  if (job == nullptr || job->ended()) {
    ZEROD_RETURN_IF_ERROR(takeover_.CheckCreation(attach));
    const absl::StatusOr<Job*> created = CreateJob(attach, caller);
    if (is_new)
      failed_launches_.Remember({caller.name, attach.job(), attach.launch(), created.status()});
    ZEROD_ASSIGN_OR_RETURN(job, created);
  }
  ZEROD_RETURN_IF_ERROR(job->Attach(peer, attach));
  unidentified_.erase(peer);
  jobs_.Bind(peer, *job);
  return absl::OkStatus();
}

absl::StatusOr<Job*> Cluster::CreateJob(const v1::Attach& attach, const Caller& caller) {
  const v1::StoredJob* const lost = jobs_.Lost(attach.job());
  if (lost == nullptr && jobs_.size() >= max_jobs_) {
    return Fail(absl::StatusCode::kResourceExhausted, "the cluster has ", max_jobs_,
                " jobs, which is its --max-jobs");
  }
  // This comes before the spec is copied, since those copies are what would not fit.
  ZEROD_RETURN_IF_ERROR(daemons_.CheckCapacity(attach.spec()));
  const bool goes_on = lost != nullptr && !TakesOver(attach, lost->trainers());
  const v1::Tier tier = goes_on ? lost->tier() : attach.tier();
  const uint32_t replicas = goes_on ? lost->replicas() : attach.replicas();
  JobSetup setup{.name = attach.job(),
                 .ephemeral = attach.ephemeral(),
                 .spec = attach.spec(),
                 .tier = tier,
                 .asked_tier = tier,
                 .gpus = {attach.gpus().begin(), attach.gpus().end()},
                 .gpu_limits = attach.gpu_limits(),
                 .leases = context_.leases,
                 .is_durable = context_.is_durable,
                 .is_journaled = election_ != 0 || (context_.is_durable && replicas > 1)};
  ZEROD_ASSIGN_OR_RETURN(setup.layout, Layout::Create(attach.spec()));
  v1::Owner& owner = *setup.placement.mutable_owner();
  owner.set_name(caller.name);
  owner.set_is_confined(!caller.is_admin);
  if (lost != nullptr) owner = lost->owner();
  if (replicas > 1) setup.placement.set_replicas(replicas);
  const PlacementRequest request{.trainers = attach.min_trainers(),
                                 .forced_transport = attach.forced_transport(),
                                 .save_directory = goes_on ? lost->periodic_save().directory() : "",
                                 .accepts_fewer_copies = lost != nullptr};
  ZEROD_RETURN_IF_ERROR(PlaceJob(setup, request, context_.candidates_for));
  setup.id = id_ + context_.new_id();

  const Footprint total = TotalFootprint(setup.layout, setup.tier);
  outbox_.Note(LogLevel::kInfo, "job '", setup.name,
               "' created: ", setup.layout.trainable_elements(), " parameters, ",
               setup.replicas() > 1 ? absl::StrCat(FewestCopies(setup), " times ") : "",
               FormatBytes(std::max(total.memory_bytes, total.disk_bytes)),
               setup.tier == v1::TIER_NVME ? " on disk" : "", " in ", setup.shards.size(),
               setup.shards.size() == 1 ? " shard" : " shards");
  return &jobs_.Add(std::make_unique<Job>(
      std::move(setup), context_, lost != nullptr ? *lost : v1::StoredJob::default_instance()));
}

void Cluster::OnReader(PeerId peer, const v1::ReaderMessage& message) {
  if (Job* const job = jobs_.Of(peer)) return job->OnReader(peer, message);
  const absl::Status status = message.has_open() ? OpenRead(peer, message.open())
                                                 : Refused("the first message must be OpenRead");
  if (!status.ok()) outbox_.ended.emplace_back(peer, status);
}

absl::Status Cluster::OpenRead(PeerId peer, const v1::OpenRead& open) {
  ZEROD_RETURN_IF_ERROR(CheckOpenRead(open));
  ZEROD_RETURN_IF_ERROR(jobs_.CheckOwner(open.job(), unidentified_.at(peer).caller));
  Job* const job = jobs_.Named(open.job());
  if (job == nullptr) return NoSuchJob(open.job());
  ZEROD_RETURN_IF_ERROR(job->OpenRead(peer, open));
  unidentified_.erase(peer);
  jobs_.Bind(peer, *job);
  return absl::OkStatus();
}

void Cluster::OnDaemon(PeerId peer, const v1::DaemonMessage& message) {
  absl::Status status = Refused("the first message must be Hello");
  if (DaemonSet::Daemon* const daemon = daemons_.Find(peer)) {
    status = Route(peer, *daemon, message);
  } else if (message.has_hello()) {
    status = Join(peer, message.hello());
  }
  if (!status.ok()) Lose(peer, status);
}

absl::Status Cluster::Join(PeerId peer, const v1::Hello& hello) {
  Unidentified& stream = unidentified_.at(peer);
  ZEROD_RETURN_IF_ERROR(CheckHello(hello, stream.caller));
  if (is_stopping_) return Unavailable("the coordinator is stopping");
  if ((hello.election() == 0) != (election_ == 0)) {
    return Refused("either every daemon of a cluster has --etcd, or none");
  }
  if (hello.election() != election_) return Unavailable("there has been another election");
  const bool may_inherit = context_.is_durable && jobs_.size() == 0;
  ZEROD_RETURN_IF_ERROR(records_.CheckShards(hello, may_inherit));
  const auto is_same = [&](const v1::Endpoint& other) {
    return other.daemon_id() == hello.endpoint().daemon_id();
  };
  if (const std::optional<PeerId> earlier = daemons_.FindIf(is_same)) {
    Lose(*earlier, absl::AbortedError("it joined again"));
  } else if (daemons_.all().size() >= kMaxDaemons) {
    return Fail(absl::StatusCode::kResourceExhausted, "a cluster has at most ", kMaxDaemons,
                " daemons");
  }
  stream.silent = absl::ZeroDuration();
  ZEROD_ASSIGN_OR_RETURN(const bool has_asked, takeover_.RecoverRecords(peer, hello));
  if (has_asked) return absl::OkStatus();
  unidentified_.erase(peer);
  daemons_.Add(peer, hello);
  takeover_.ClaimShards(peer, hello);
  for (const auto& [id, job] : jobs_.live()) job->RequestMove();
  return absl::OkStatus();
}

absl::Status Cluster::Route(PeerId peer, DaemonSet::Daemon& daemon,
                            const v1::DaemonMessage& message) {
  daemon.silent = absl::ZeroDuration();
  switch (message.body_case()) {
    case v1::DaemonMessage::kUsage:
      daemon.used_bytes = message.usage().memory_used_bytes();
      *daemon.hello.mutable_failed_gpus() = message.usage().failed_gpus();
      return absl::OkStatus();
    case v1::DaemonMessage::kStopping:
      OnStopping(peer, daemon, message.patience_s());
      return absl::OkStatus();
    case v1::DaemonMessage::BODY_NOT_SET:
    case v1::DaemonMessage::kHello:
    case v1::DaemonMessage::kDraftKept:  // CoordinatorService handles these.
      return Invalid("the message is empty, unknown, or a second Hello");
    default:
      Job* const job = jobs_.WithId(message.stamp().job_id());
      return job == nullptr ? absl::OkStatus() : job->OnDaemon(peer, message);
  }
}

void Cluster::OnStopping(PeerId peer, DaemonSet::Daemon& daemon, double patience_s) {
  constexpr double kLongestPatienceS = 1e6;
  daemon.is_stopping = true;
  const bool is_coordinator = daemon.hello.endpoint().is_coordinator();
  is_stopping_ |= is_coordinator;
  for (const auto& [id, job] : jobs_.live()) {
    Departure departure{
        .daemon = peer,
        .why = Unavailable(daemon.Name(), " is stopping"),
        .patience = absl::Seconds(patience_s > 0 ? std::min(patience_s, kLongestPatienceS) : 0),
        .resigns = daemon.hello.is_elected()};
    // No daemon is peer 0, so a job that awaits that peer never resumes.
    if (is_coordinator || job->IsOn(peer)) departure.awaited = is_coordinator ? 0 : peer;
    if (departure.awaited || departure.resigns) job->Suspend(std::move(departure));
  }
}

void Cluster::ReleaseStoppingDaemons() {
  std::vector<PeerId> done;
  for (const auto& [peer, daemon] : daemons_.all()) {
    if (!daemon.is_stopping) continue;
    // A coordinator waits for all shards to be parked, since nobody else could park them.
    const bool all = daemon.hello.endpoint().is_coordinator();
    const auto is_ready = [&, peer = peer](const auto& job) {
      if (job.second->HoldsUp(peer)) return false;
      return job.second->IsParked(all) || (!all && !job.second->IsOn(peer));
    };
    if (std::ranges::all_of(jobs_.live(), is_ready)) done.push_back(peer);
  }
  for (const PeerId peer : done) Lose(peer, absl::OkStatus());
}

void Cluster::Lose(PeerId peer, const absl::Status& why) {
  if (Job* const job = jobs_.Of(peer)) return job->Lose(peer, why);
  if (daemons_.Find(peer) != nullptr) {
    const DaemonSet::Daemon daemon = daemons_.Remove(peer);
    const std::string loss = absl::StrCat(daemon.Name(), " was lost (", why.message(), ")");
    outbox_.Note(LogLevel::kInfo, why.ok() ? daemon.Name() + " has stopped" : loss);
    for (const auto& [id, job] : jobs_.live()) {
      job->LoseDaemon(peer, loss, daemon.hello.has_state_directory() || is_stopping_);
    }
  }
  outbox_.ended.emplace_back(peer, why);
}

void Cluster::Tick(absl::Duration elapsed) {
  const absl::Status silence = Fail(absl::StatusCode::kAborted, "it was silent for ",
                                    absl::FormatDuration(context_.leases.lease));
  for (auto& [peer, stream] : unidentified_) {
    if ((stream.silent += elapsed) >= context_.leases.lease)
      outbox_.ended.emplace_back(peer, silence);
  }
  takeover_.Tick(elapsed);
  for (const PeerId peer : daemons_.Tick(elapsed)) Lose(peer, silence);
  jobs_.Tick(elapsed);
}

absl::Status Cluster::DeleteJob(const v1::DeleteJobRequest& request, const Caller& caller) {
  const std::string& name = request.name();
  ZEROD_RETURN_IF_ERROR(CheckName("the job's name", name));
  ZEROD_RETURN_IF_ERROR(jobs_.CheckOwner(name, caller));
  Job* const job = jobs_.Named(name);
  const bool is_lost =
      jobs_.Lost(name) != nullptr || (caller.is_admin && !records_.CheckRecord(name).ok());
  if (job == nullptr && !is_lost) return NoSuchJob(name);
  if (job != nullptr && job->trainers() > 0 && !request.force()) {
    return Refused("job '", name, "' has trainers; stop them first, or use --force");
  }
  records_.NoteDeletion(name);
  if (is_lost) jobs_.ForgetLost(name);
  if (job != nullptr) job->End(Fail(absl::StatusCode::kAborted, "job '", name, "' was deleted"));
  return absl::OkStatus();
}

absl::StatusOr<v1::DrainReply> Cluster::Drain(const v1::DrainRequest& request) {
  ZEROD_RETURN_IF_ERROR(CheckName("the daemon", request.daemon()));
  const std::optional<PeerId> peer = daemons_.FindIf([&](const v1::Endpoint& endpoint) {
    return endpoint.address() == request.daemon() || endpoint.daemon_id() == request.daemon();
  });
  if (!peer) {
    return Fail(absl::StatusCode::kNotFound, "no daemon has the address or id '", request.daemon(),
                "'");
  }
  const bool is_first_request = daemons_.SetDraining(*peer, true);
  v1::DrainReply reply;
  for (const auto& [id, job] : jobs_.live()) {
    if (!job->IsOn(*peer)) continue;
    if (absl::Status error = job->TakeMoveError(); !is_first_request && !error.ok()) {
      daemons_.SetDraining(*peer, false);
      return error;
    }
    if (is_first_request || !job->IsMoving()) job->RequestMove();
    job->MoveIfUntrained();
    reply.add_jobs(job->name());
  }
  return reply;
}

Outbox Cluster::Flush() {
  ReleaseStoppingDaemons();
  jobs_.Sweep();
  for (const auto& [name, record] : outbox_.records) records_.NoteWrite(name);
  for (const auto& [peer, why] : outbox_.ended) unidentified_.erase(peer);
  return std::exchange(outbox_, {});
}

v1::ClusterStatus Cluster::Describe(const Caller& caller) const {
  v1::ClusterStatus status;
  daemons_.Describe(status);
  jobs_.Describe(caller, status);
  if (!caller.is_admin) return status;
  for (const std::string& fault : records_.Faults()) status.add_record_faults(fault);
  return status;
}

bool Cluster::IsNeeded() const {
  return std::ranges::any_of(jobs_.live(), [](const auto& job) { return job.second->IsNeeded(); });
}

}  // namespace zerod::server
