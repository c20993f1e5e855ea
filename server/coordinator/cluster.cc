#include "server/coordinator/cluster.h"

#include <algorithm>

#include "common/address.h"
#include "common/checkpoint/names.h"
#include "common/footprint.h"
#include "common/messages.h"
#include "common/status.h"
#include "common/text.h"
#include "server/coordinator/gpu_placement.h"

namespace zerod::server {
namespace {

absl::Status NoSuchJob(const std::string& name) {
  return Fail(absl::StatusCode::kNotFound, "there is no job '", name, "'");
}

}  // namespace

void Cluster::OnOpened(PeerId peer) { strangers_[peer] = absl::ZeroDuration(); }

void Cluster::OnTrainer(PeerId peer, const v1::TrainerMessage& message) {
  if (const auto found = job_of_.find(peer); found != job_of_.end()) {
    return found->second->OnTrainer(peer, message);
  }
  const absl::Status status = message.has_attach() ? Attach(peer, message.attach())
                                                   : Refused("the first message must be Attach");
  if (status.ok()) {
    strangers_.erase(peer);
  } else {
    outbox_.Note(LogLevel::kWarning, "refused a trainer: ", status.message());
    outbox_.ended.emplace_back(peer, status);
  }
}

absl::Status Cluster::Attach(PeerId peer, const v1::Attach& attach) {
  ZEROD_RETURN_IF_ERROR(CheckAttach(attach));
  Job* job = FindJob(attach.job());
  if (job != nullptr) job->ExpireLapsed();
  ZEROD_RETURN_IF_ERROR(failed_launches_.Check(attach.launch()));
  if (job == nullptr || job->ended()) {
    const absl::StatusOr<Job*> created = CreateJob(attach);
    if (!created.ok()) {
      failed_launches_.Remember(attach.launch(), created.status());
      return created.status();
    }
    job = *created;
  }
  ZEROD_RETURN_IF_ERROR(job->Attach(peer, attach));
  job_of_[peer] = job;
  return absl::OkStatus();
}

absl::StatusOr<Job*> Cluster::CreateJob(const v1::Attach& attach) {
  if (daemons_.empty()) return Unavailable("the coordinator has no daemons yet");
  ZEROD_ASSIGN_OR_RETURN(Layout layout, Layout::Create(attach.spec()));
  const std::vector<std::string> gpus(attach.gpus().begin(), attach.gpus().end());
  std::vector<PeerId> peers;
  std::vector<Room> rooms;
  for (const auto& [peer, daemon] : daemons_) {
    if (attach.tier() == v1::TIER_NVME && daemon.hello.nvme_directories() == 0) continue;
    peers.push_back(peer);
    rooms.push_back(RoomOn(peer));
    KeepUsableGpus(attach.tier(), gpus, daemon.hello.endpoint(), rooms.back());
  }
  const bool lacks_gpus =
      attach.tier() == v1::TIER_GPU && std::none_of(rooms.begin(), rooms.end(), HasGpuRoom);
  const v1::Tier tier = lacks_gpus ? v1::TIER_CPU : attach.tier();
  const auto overhead = [&](const v1::Hello& hello) {
    return ShardOverheadBytes(layout, tier, hello.memory_budget_bytes(), hello.nvme_directories());
  };
  uint64_t overhead_bytes = 0;
  for (const PeerId peer : peers) {
    overhead_bytes = std::max(overhead_bytes, overhead(daemons_.at(peer).hello));
  }
  if (peers.empty()) {
    return Refused("the job asks for the nvme tier, but no daemon was started with --nvme-dir");
  }
  ZEROD_ASSIGN_OR_RETURN(
      const Plan plan,
      PlaceWithGpus(layout, tier, rooms, overhead_bytes + StagingBytes(attach.min_trainers())));
  JobSetup setup{.name = attach.job(),
                 .id = new_id_(),
                 .ephemeral = attach.ephemeral(),
                 .spec = attach.spec(),
                 .tier = tier,
                 .gpus = gpus,
                 .leases = leases_};
  setup.placement.mutable_runs()->Add(plan.runs.begin(), plan.runs.end());
  Footprint total;
  std::vector<Room> shard_rooms;
  for (const Plan::Share& share : plan.shares) {
    shard_rooms.push_back(rooms[share.daemon]);
    const v1::Hello& hello = daemons_.at(peers[share.daemon]).hello;
    v1::Endpoint& endpoint = *setup.placement.add_daemons() = hello.endpoint();
    endpoint.set_host(hello.host());
    JobSetup::Shard& shard =
        setup.shards.emplace_back(JobSetup::Shard{peers[share.daemon], share.chunks});
    shard.size.set_memory_bytes(share.size.memory_bytes + overhead(hello));
    shard.size.set_disk_bytes(share.size.disk_bytes);
    shard.checkpoint_roots.assign(hello.checkpoint_roots().begin(), hello.checkpoint_roots().end());
    total += share.size;
  }
  outbox_.Note(LogLevel::kInfo, "job '", setup.name, "' created: ", layout.trainable_elements(),
               " parameters, ", FormatBytes(std::max(total.memory_bytes, total.disk_bytes)),
               tier == v1::TIER_NVME ? " on disk" : "", " in ", plan.shares.size(),
               plan.shares.size() == 1 ? " shard" : " shards");
  setup.layout = std::move(layout);
  SpreadOverGpus(setup, shard_rooms);
  std::unique_ptr<Job>& job = jobs_[setup.id];
  job = std::make_unique<Job>(
      std::move(setup), failed_launches_, new_id_, [this](PeerId daemon) { return RoomOn(daemon); },
      outbox_);
  return job.get();
}

Room Cluster::RoomOn(PeerId daemon) const {
  const v1::Hello& hello = daemons_.at(daemon).hello;
  Room room{.memory_bytes = hello.memory_budget_bytes(), .gpu_bytes = UsedGpuBytes(daemon)};
  for (const auto& [id, job] : jobs_) {
    room.memory_bytes -= std::min(room.memory_bytes, job->BytesOn(daemon));
  }
  for (int gpu = 0; gpu < hello.endpoint().gpus_size(); ++gpu) {
    const uint64_t budget = hello.endpoint().gpus(gpu).budget_bytes();
    room.gpu_bytes[gpu] = budget - std::min(budget, GpuSlotsBytes(budget) + room.gpu_bytes[gpu]);
  }
  return room;
}

std::vector<uint64_t> Cluster::UsedGpuBytes(PeerId daemon) const {
  std::vector<uint64_t> bytes(daemons_.at(daemon).hello.endpoint().gpus_size());
  for (const auto& [id, job] : jobs_) job->AddGpuBytesOn(daemon, bytes);
  return bytes;
}

void Cluster::OnReader(PeerId peer, const v1::ReaderMessage& message) {
  if (const auto found = job_of_.find(peer); found != job_of_.end()) {
    return found->second->OnReader(peer, message);
  }
  const absl::Status status = message.has_open() ? OpenRead(peer, message.open())
                                                 : Refused("the first message must be OpenRead");
  if (!status.ok()) outbox_.ended.emplace_back(peer, status);
}

absl::Status Cluster::OpenRead(PeerId peer, const v1::OpenRead& open) {
  ZEROD_RETURN_IF_ERROR(CheckOpenRead(open));
  Job* const job = FindJob(open.job());
  if (job == nullptr) return NoSuchJob(open.job());
  ZEROD_RETURN_IF_ERROR(job->OpenRead(peer, open));
  strangers_.erase(peer);
  job_of_[peer] = job;
  return absl::OkStatus();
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
  ZEROD_RETURN_IF_ERROR(CheckProtocolVersion(hello.protocol_version()));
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
  const auto earlier = std::find_if(daemons_.begin(), daemons_.end(), [&](const auto& entry) {
    return entry.second.hello.endpoint().daemon_id() == endpoint.daemon_id();
  });
  if (earlier != daemons_.end()) Lose(earlier->first, absl::AbortedError("it joined again"));
  strangers_.erase(peer);
  daemons_[peer].hello = hello;
  outbox_.to_daemons.emplace_back(peer, v1::DaemonCommand()).second.mutable_welcome();
  outbox_.Note(LogLevel::kInfo, "daemon ", endpoint.address(), " joined with ",
               FormatBytes(hello.memory_budget_bytes()));
  return absl::OkStatus();
}

absl::Status Cluster::Hear(PeerId peer, const v1::DaemonMessage& message) {
  Daemon& daemon = daemons_.at(peer);
  daemon.silent = absl::ZeroDuration();
  if (message.has_usage()) {
    daemon.used_bytes = message.usage().memory_used_bytes();
    return absl::OkStatus();
  }
  if (!message.has_shard_created() && !message.has_measurement() && !message.has_shard_lost() &&
      !message.has_snapshot()) {
    return Invalid("the message is empty, unknown, or a second Hello");
  }
  const auto job = jobs_.find(message.stamp().job_id());
  return job == jobs_.end() ? absl::OkStatus() : job->second->OnDaemon(peer, message);
}

void Cluster::Lose(PeerId peer, const absl::Status& why) {
  if (const auto found = job_of_.find(peer); found != job_of_.end()) {
    return found->second->Lose(peer, why);
  }
  if (const auto daemon = daemons_.extract(peer)) {
    const std::string loss = absl::StrCat("daemon ", daemon.mapped().hello.endpoint().address(),
                                          " was lost (", why.message(), ")");
    outbox_.Note(LogLevel::kInfo, loss);  // each job that it ends is a warning
    for (const auto& [id, job] : jobs_) {
      if (job->BytesOn(peer) == 0) continue;
      job->End(Unavailable(loss, ", and with it a part of job '", job->name(), "'"));
    }
  }
  outbox_.ended.emplace_back(peer, why);
}

void Cluster::Tick(absl::Duration elapsed) {
  const absl::Status silence =
      Fail(absl::StatusCode::kAborted, "it was silent for ", absl::FormatDuration(leases_.lease));
  for (auto& [peer, silent] : strangers_) {
    if ((silent += elapsed) >= leases_.lease) outbox_.ended.emplace_back(peer, silence);
  }
  if (jobs_.empty()) return;  // an idle cluster sends nothing
  const bool ping = (since_ping_ += elapsed) >= leases_.lease / 8;
  if (ping) since_ping_ = absl::ZeroDuration();
  std::vector<PeerId> lost;
  for (auto& [peer, daemon] : daemons_) {
    if ((daemon.silent += elapsed) >= leases_.lease) lost.push_back(peer);
    if (ping) outbox_.to_daemons.emplace_back(peer, v1::DaemonCommand()).second.mutable_ping();
  }
  for (PeerId peer : lost) Lose(peer, silence);
  for (const auto& [id, job] : jobs_) job->Tick(elapsed);
}

absl::Status Cluster::DeleteJob(const v1::DeleteJobRequest& request) {
  ZEROD_RETURN_IF_ERROR(CheckName("the job's name", request.name()));
  Job* const job = FindJob(request.name());
  if (job == nullptr) return NoSuchJob(request.name());
  if (job->trainers() > 0 && !request.force()) {
    return Refused("job '", request.name(), "' has trainers; stop them first, or use --force");
  }
  job->End(Fail(absl::StatusCode::kAborted, "job '", request.name(), "' was deleted"));
  return absl::OkStatus();
}

Outbox Cluster::Flush() {
  for (const auto& [peer, why] : outbox_.ended) {
    strangers_.erase(peer);
    job_of_.erase(peer);
  }
  std::erase_if(jobs_, [](const auto& entry) { return entry.second->ended(); });
  return std::exchange(outbox_, {});
}

v1::ClusterStatus Cluster::Describe() const {
  v1::ClusterStatus status;
  for (const auto& [peer, daemon] : daemons_) {
    const v1::Hello& hello = daemon.hello;
    v1::DaemonStatus& row = *status.add_daemons();
    row.set_id(hello.endpoint().daemon_id());
    row.set_address(hello.endpoint().address());
    row.set_is_coordinator(hello.endpoint().is_coordinator());
    row.set_host(hello.host());
    row.set_pid(hello.pid());
    row.set_memory_budget_bytes(hello.memory_budget_bytes());
    row.set_memory_used_bytes(daemon.used_bytes);
    row.set_threads(hello.threads());
    row.set_simd_target(hello.simd_target());
    for (const uint64_t used_bytes : UsedGpuBytes(peer)) {
      const v1::Gpu& gpu = hello.endpoint().gpus(row.gpus_size());
      v1::GpuStatus& card = *row.add_gpus();
      card.set_uuid(gpu.uuid());
      card.set_model(gpu.model());
      card.set_budget_bytes(gpu.budget_bytes());
      card.set_used_bytes(used_bytes);
    }
  }
  for (const auto& [id, job] : jobs_) *status.add_jobs() = job->Describe();
  std::sort(status.mutable_jobs()->begin(), status.mutable_jobs()->end(),
            [](const v1::JobStatus& a, const v1::JobStatus& b) { return a.name() < b.name(); });
  return status;
}

bool Cluster::IsNeeded() const {
  return std::any_of(jobs_.begin(), jobs_.end(),
                     [](const auto& entry) { return entry.second->IsNeeded(); });
}

Job* Cluster::FindJob(const std::string& name) const {
  for (const auto& [id, job] : jobs_) {
    if (job->name() == name) return job.get();
  }
  return nullptr;
}

}  // namespace zerod::server
