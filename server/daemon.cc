#include "server/daemon.h"

#include <unistd.h>

#include <filesystem>

#include "absl/time/clock.h"
#include "common/checkpoint/names.h"
#include "common/os/host.h"
#include "common/rpc/methods.h"
#include "common/text.h"
#include "kernels/kernels.h"
#include "server/coordinator/service.h"
#include "server/shard/coordinator_link.h"
#include "server/shard/shard_host.h"
#include "server/transport/lane_server.h"
#include "server/transport/listen_check.h"
#include "server/transport/rpc_server.h"
#include "server/transport/shm_listener.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::server {
namespace {

using UnaryReply = absl::StatusOr<rpc::Message>;

absl::StatusOr<Address> ShmAddress(const std::string& socket_dir, const std::string& daemon_id) {
  // An abstract socket leaves no file, and is reachable from the daemon's network namespace.
  if (socket_dir.empty()) return Address::Parse("unix-abstract:zerod-shm-" + daemon_id);
  std::error_code error;
  const std::filesystem::path directory = std::filesystem::canonical(socket_dir, error);
  if (error) return Invalid("--socket-dir ", socket_dir, ": ", error.message());
  return Address::Parse("unix:" + (directory / ("zerod-" + daemon_id + ".shm")).string());
}

// Trainers have working directories of their own.
Address Absolute(Address address) {
  std::error_code error;
  if (address.kind == Address::Kind::kUnixPath) {
    address.name = std::filesystem::absolute(address.name, error).string();
  }
  return address;
}

absl::StatusOr<std::vector<std::string>> OpenRoots(const std::vector<std::string>& paths) {
  std::vector<std::string> roots;
  for (const std::string& path : paths) {
    ZEROD_ASSIGN_OR_RETURN(roots.emplace_back(), checkpoint::ResolveDirectory(path));
    const auto opened = io::Directory::Open(roots.back(), io::Directory::IfMissing::kCreate);
    ZEROD_RETURN_IF_ERROR(Annotate(opened.status(), "--checkpoint-root"));
  }
  return roots;
}

}  // namespace

struct Daemon::Parts {
  Parts(const DaemonOptions& options, std::unique_ptr<Disks> its_disks,
        std::unique_ptr<Gpus> its_gpus, const std::vector<std::string>& roots,
        std::unique_ptr<StateDirectory> its_state)
      : state(std::move(its_state)),
        shutdown_timeout(options.shutdown_timeout),
        budget(options.memory_bytes),
        pool(options.threads),
        disks(std::move(its_disks)),
        gpus(std::move(its_gpus)),
        shards({budget, pool, disks.get(), roots, gpus.get()}, state.get()),
        lanes(id, shards, budget, *gpus),
        link(shards, budget) {
    if (options.join.empty())
      coordinator.emplace(Leases{options.lease, !options.is_private}, state.get(), id);
  }

  RpcServer::Methods Methods();
  absl::Status NotCoordinator() {
    return Refused("this daemon is not the coordinator; that is ", link.coordinator_address());
  }

  const std::unique_ptr<StateDirectory> state;
  const absl::Duration shutdown_timeout;
  const std::string id = state ? state->daemon_id() : RandomId();
  Address address;
  MemoryBudget budget;
  kernels::ThreadPool pool;
  const std::unique_ptr<Disks> disks;
  const std::unique_ptr<Gpus> gpus;
  ShardHost shards;
  LaneServer lanes;
  CoordinatorLink link;
  std::optional<CoordinatorService> coordinator;
  std::unique_ptr<ShmListener> shm;
  std::unique_ptr<RpcServer> rpc;
};

RpcServer::Methods Daemon::Parts::Methods() {
  const auto to_coordinator = [this](auto accept) {
    return [this, accept](std::unique_ptr<rpc::Stream> stream) {
      coordinator ? (*coordinator.*accept)(std::move(stream)) : stream->Finish(NotCoordinator());
    };
  };
  const auto transfer = [this](std::unique_ptr<rpc::Stream> stream) {
    lanes.Accept(MakeGrpcLane(std::move(stream), LaneEnd::kDaemon), LaneServer::Carrier::kGrpc);
  };
  const auto locate = [this](const rpc::Message&) -> UnaryReply {
    v1::LocateReply reply;
    reply.set_protocol_version(kProtocolVersion);
    reply.set_version(ZEROD_VERSION);
    // Even a coordinator is of no use to trainers until its own shards have joined.
    const std::string joined = link.coordinator_address();
    if (joined.empty()) return Unavailable("it has joined no cluster yet");
    if (!coordinator) reply.set_coordinator_address(joined);
    return rpc::Message(reply);
  };
  const auto get_status = [this](const rpc::Message&) -> UnaryReply {
    if (!coordinator) return NotCoordinator();
    return rpc::Message(coordinator->Describe());
  };
  const auto delete_job = [this](const rpc::Message& bytes) -> UnaryReply {
    if (!coordinator) return NotCoordinator();
    v1::DeleteJobRequest request;
    ZEROD_RETURN_IF_ERROR(bytes.Parse(request));
    ZEROD_RETURN_IF_ERROR(coordinator->DeleteJob(request));
    return rpc::Message(v1::DeleteJobReply());
  };
  const auto drain = [this](const rpc::Message& bytes) -> UnaryReply {
    if (!coordinator) return NotCoordinator();
    v1::DrainRequest request;
    ZEROD_RETURN_IF_ERROR(bytes.Parse(request));
    ZEROD_ASSIGN_OR_RETURN(const v1::DrainReply reply, coordinator->Drain(request));
    return rpc::Message(reply);
  };
  return {{rpc::kTrain, to_coordinator(&CoordinatorService::AcceptTrainer)},
          {rpc::kJoin, to_coordinator(&CoordinatorService::AcceptDaemon)},
          {rpc::kRead, to_coordinator(&CoordinatorService::AcceptReader)},
          {rpc::kTransfer, transfer},
          {rpc::kLocate, Unary(locate)},
          {rpc::kGetStatus, Unary(get_status)},
          {rpc::kDeleteJob, Unary(delete_job)},
          {rpc::kDrain, Unary(drain)}};
}

Daemon::Daemon(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const DaemonOptions& options,
                                                      const std::function<absl::Status()>& check) {
  ZEROD_ASSIGN_OR_RETURN(ListenCheck listen, CheckListenAddress(options.listen));
  if (!listen.local_only && !options.insecure) {
    return Refused("other hosts could reach ", options.listen.ToString(),
                   ", and nothing is encrypted or authenticated; on a network that you trust, "
                   "pass --insecure");
  }
  std::unique_ptr<StateDirectory> state;
  if (!options.state_dir.empty()) {
    absl::StatusOr<std::unique_ptr<StateDirectory>> opened =
        StateDirectory::Open(options.state_dir);
    ZEROD_RETURN_IF_ERROR(Annotate(opened.status(), "--state-dir"));
    state = *std::move(opened);
  }
  std::unique_ptr<Disks> disks;
  if (!options.nvme_dirs.empty()) {
    absl::StatusOr<std::unique_ptr<Disks>> opened = Disks::Open(options.nvme_dirs);
    ZEROD_RETURN_IF_ERROR(Annotate(opened.status(), "--nvme-dir"));
    disks = *std::move(opened);
  }
  absl::StatusOr<std::unique_ptr<Gpus>> gpus = Gpus::Open(options.gpus);
  ZEROD_RETURN_IF_ERROR(Annotate(gpus.status(), "--gpu"));
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> roots, OpenRoots(options.checkpoint_roots));
  std::unique_ptr<Daemon> daemon(new Daemon(std::make_unique<Parts>(
      options, std::move(disks), *std::move(gpus), roots, std::move(state))));
  Parts& parts = *daemon->parts_;
  if (parts.state) {
    ZEROD_RETURN_IF_ERROR(parts.shards.Load([&] { return check ? check() : absl::OkStatus(); }));
  }
  if (parts.coordinator)
    ZEROD_RETURN_IF_ERROR(Annotate(parts.coordinator->Restore(), "--state-dir"));
  ZEROD_ASSIGN_OR_RETURN(const Address shm_address, ShmAddress(options.socket_dir, parts.id));
  ZEROD_ASSIGN_OR_RETURN(parts.shm, ShmListener::Start(shm_address, [&parts](Descriptor socket) {
                           parts.lanes.Accept(MakeShmLane(std::move(socket), LaneEnd::kDaemon),
                                              LaneServer::Carrier::kShm);
                         }));
  ZEROD_ASSIGN_OR_RETURN(parts.rpc, RpcServer::Start(options.listen, parts.Methods()));
  listen.lock = Descriptor();

  Address own = parts.address = Absolute(parts.rpc->address());
  if (listen.wildcard) {
    own.name = "127.0.0.1";  // gRPC binds both IP versions for either wildcard
    parts.address.name = HostName();
  }
  parts.address = options.advertise.value_or(parts.address);

  v1::Hello hello;
  hello.set_protocol_version(kProtocolVersion);
  hello.mutable_endpoint()->set_daemon_id(parts.id);
  hello.mutable_endpoint()->set_address(parts.address.ToString());
  hello.mutable_endpoint()->set_shm_address(shm_address.ToString());
  hello.mutable_endpoint()->set_is_coordinator(parts.coordinator.has_value());
  for (const Card& card : parts.gpus->cards()) {
    v1::Gpu& gpu = *hello.mutable_endpoint()->add_gpus();
    gpu.set_uuid(card.gpu.identity().uuid);
    gpu.set_model(card.gpu.identity().model);
    gpu.set_budget_bytes(card.budget_bytes);
  }
  hello.set_memory_budget_bytes(options.memory_bytes);
  hello.set_host(HostName());
  hello.set_pid(getpid());
  hello.set_threads(options.threads);
  hello.set_simd_target(std::string(kernels::SimdTarget()));
  hello.set_has_state_directory(parts.state != nullptr);
  hello.set_nvme_directories(options.nvme_dirs.size());
  hello.mutable_checkpoint_roots()->Add(roots.begin(), roots.end());
  // The coordinator's own shards join like any others.
  const std::string join = parts.coordinator ? own.ToString() : options.join;
  ZEROD_RETURN_IF_ERROR(
      Annotate(parts.link.Start(join, hello, options.join_timeout, check), "cannot join"));
  parts.rpc->SetServing(true);
  return daemon;
}

absl::Status Daemon::Save() {
  if (!parts_->state) return absl::OkStatus();
  const absl::Duration timeout = parts_->shutdown_timeout;
  const absl::Time give_up = absl::Now() + timeout;
  parts_->rpc->SetServing(false);
  absl::Status status = parts_->link.Depart(timeout / 2);
  status.Update(parts_->shards.Save([&] {
    if (absl::Now() < give_up) return absl::OkStatus();
    return Fail(absl::StatusCode::kDeadlineExceeded, "--shutdown-timeout of ",
                absl::FormatDuration(timeout), " has run out");
  }));
  return status;
}

Daemon::~Daemon() {
  if (parts_->rpc) parts_->rpc->SetServing(false);
  parts_->link.BeginStop();
  if (parts_->coordinator) parts_->coordinator->Stop();
  parts_->link.Stop();
  parts_->shm.reset();
  parts_->lanes.Stop();
  parts_->rpc.reset();
}

const Address& Daemon::address() const { return parts_->address; }

bool Daemon::IsNeeded() const {
  return parts_->coordinator ? parts_->coordinator->IsNeeded() : !parts_->shards.IsEmpty();
}

}  // namespace zerod::server
