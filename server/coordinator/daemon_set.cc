#include "server/coordinator/daemon_set.h"

#include <algorithm>
#include <utility>

#include "common/address.h"
#include "common/checkpoint/names.h"
#include "common/footprint.h"
#include "common/messages.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"
#include "server/coordinator/placement/gpu_limits.h"

namespace zerod::server {
namespace {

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

absl::Status CheckHello(const v1::Hello& hello, const Caller& caller) {
  const v1::Endpoint& endpoint = hello.endpoint();
  ZEROD_RETURN_IF_ERROR(CheckProtocol("the joining daemon", hello.protocol_version(),
                                      hello.version(), "the coordinator"));
  if (hello.has_tokens() && caller.name.empty()) {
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
  return absl::OkStatus();
}

DaemonSet::Daemon* DaemonSet::Find(PeerId peer) {
  const auto found = daemons_.find(peer);
  return found == daemons_.end() ? nullptr : &found->second;
}

std::optional<PeerId> DaemonSet::FindIf(
    absl::FunctionRef<bool(const v1::Endpoint&)> matches) const {
  for (const auto& [peer, daemon] : daemons_) {
    if (matches(daemon.hello.endpoint())) return peer;
  }
  return std::nullopt;
}

void DaemonSet::Add(PeerId peer, v1::Hello hello) {
  hello.clear_parked();
  hello.clear_live();
  hello.clear_record();
  Daemon& daemon = daemons_[peer];
  daemon.is_draining = hello.is_draining();
  daemon.hello = std::move(hello);
  outbox_.To(peer).mutable_welcome();
  outbox_.Note(LogLevel::kInfo, daemon.Name(), " joined with ",
               FormatBytes(daemon.hello.memory_budget_bytes()));
}

bool DaemonSet::SetDraining(PeerId peer, bool is_draining) {
  if (std::exchange(daemons_.at(peer).is_draining, is_draining) == is_draining) return false;
  outbox_.To(peer).mutable_ping()->set_is_draining(is_draining);
  return true;
}

std::vector<PeerId> DaemonSet::Tick(absl::Duration elapsed) {
  if (jobs_.live().empty()) return {};  // An idle cluster sends nothing.
  const bool pings = (since_ping_ += elapsed) >= lease_ / 8;
  if (pings) since_ping_ = absl::ZeroDuration();
  std::vector<PeerId> lapsed;
  for (auto& [peer, daemon] : daemons_) {
    if ((daemon.silent += elapsed) >= lease_) lapsed.push_back(peer);
    if (!pings) continue;
    const auto holds_up = [peer = peer](const auto& job) { return job.second->HoldsUp(peer); };
    outbox_.To(peer).mutable_ping()->set_awaits_step(std::ranges::any_of(jobs_.live(), holds_up));
  }
  return lapsed;
}

absl::Status DaemonSet::CheckFeatures(const v1::Attach& attach) const {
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

absl::Status DaemonSet::CheckCapacity(const v1::JobSpec& spec) const {
  const auto is_open = [](const auto& entry) {
    return !entry.second.is_draining && !entry.second.is_stopping;
  };
  if (std::ranges::none_of(daemons_, is_open)) {
    return Unavailable("the coordinator has no daemons yet, or only drained ones");
  }
  const TensorNames names = TensorNames::Of(spec);
  uint64_t budget_bytes = 0;
  for (const auto& [peer, daemon] : daemons_) {
    budget_bytes = std::max(budget_bytes, daemon.hello.memory_budget_bytes());
  }
  if (TensorRecordsBytes(names) > budget_bytes) {
    return Fail(absl::StatusCode::kResourceExhausted, "the records and names of ", names.count,
                " tensors take ", FormatBytes(TensorRecordsBytes(names)),
                " on each daemon, but the largest --memory is ", FormatBytes(budget_bytes),
                "; raise it, or stack small tensors into larger ones");
  }
  return absl::OkStatus();
}

v1::ShardSize DaemonSet::ClaimsOn(PeerId peer) const {
  v1::ShardSize all;
  all.mutable_gpu_bytes()->Resize(daemons_.at(peer).hello.endpoint().gpus_size(), 0);
  for (const auto& [id, job] : jobs_.live()) {
    const v1::ShardSize claim = job->ClaimOn(peer).value_or(v1::ShardSize());
    all.set_memory_bytes(all.memory_bytes() + claim.memory_bytes());
    for (int gpu = 0; gpu < claim.gpu_bytes_size(); ++gpu) {
      all.set_gpu_bytes(gpu, all.gpu_bytes(gpu) + claim.gpu_bytes(gpu));
    }
  }
  return all;
}

Room DaemonSet::RoomOn(PeerId peer) const {
  const v1::Hello& hello = daemons_.at(peer).hello;
  const v1::ShardSize claims = ClaimsOn(peer);
  const auto left = [](uint64_t budget, uint64_t used) { return budget - std::min(budget, used); };
  Room room{.memory_bytes = left(hello.memory_budget_bytes(), claims.memory_bytes())};
  for (int gpu = 0; gpu < hello.endpoint().gpus_size(); ++gpu) {
    const uint64_t budget = HasFailed(hello, gpu) ? 0 : hello.endpoint().gpus(gpu).budget_bytes();
    room.gpu_bytes.push_back(left(budget, GpuBuffersBytes(budget) + claims.gpu_bytes(gpu)));
  }
  return room;
}

std::vector<Candidate> DaemonSet::CandidatesFor(const JobSetup& job) const {
  std::vector<Candidate> candidates;
  for (const auto& [peer, daemon] : daemons_) {
    const v1::Hello& hello = daemon.hello;
    if (daemon.is_stopping || (job.tier == v1::TIER_NVME && hello.nvme_directories() == 0))
      continue;
    const auto has = [&](const std::string& need) {
      return std::ranges::count(hello.features(), need) > 0;
    };
    if (!std::ranges::all_of(job.needs, has)) continue;
    Room room = RoomOn(peer);
    LimitGpuRoom(job, peer, hello.endpoint(), room);
    candidates.push_back({peer,
                          hello.endpoint(),
                          {hello.checkpoint_roots().begin(), hello.checkpoint_roots().end()},
                          room.memory_bytes,
                          ShardOverheadBytes(job.layout, job.tier, hello.memory_budget_bytes(),
                                             hello.nvme_directories()),
                          daemon.is_draining,
                          std::move(room.gpu_bytes)});
    Candidate& candidate = candidates.back();
    candidate.endpoint.set_host(hello.host());
    candidate.boot_id = hello.boot_id();
    candidate.nccl = {hello.nccl().version(), hello.nccl().host_id()};
    for (int gpu = 0; gpu < hello.endpoint().gpus_size(); ++gpu) {
      if (!HasFailed(hello, gpu)) candidate.nccl.gpus.push_back(hello.endpoint().gpus(gpu).uuid());
    }
  }
  return candidates;
}

void DaemonSet::Describe(v1::ClusterStatus& status) const {
  for (const auto& [peer, daemon] : daemons_) {
    v1::DaemonStatus& row = *status.add_daemons() = DescribeDaemon(daemon.hello);
    row.set_memory_used_bytes(daemon.used_bytes);
    row.set_is_draining(daemon.is_draining);
    const v1::ShardSize claims = ClaimsOn(peer);
    for (int gpu = 0; gpu < row.gpus_size(); ++gpu) {
      row.mutable_gpus(gpu)->set_used_bytes(claims.gpu_bytes(gpu));
    }
  }
}

}  // namespace zerod::server
