#include "server/daemon.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <filesystem>
#include <future>
#include <thread>

#include "absl/time/clock.h"
#include "common/checkpoint/names.h"
#include "common/deadline.h"
#include "common/os/host.h"
#include "common/rpc/locate.h"
#include "common/rpc/methods.h"
#include "common/text.h"
#include "common/version.h"
#include "kernels/kernels.h"
#include "server/coordinator/service.h"
#include "server/cpus.h"
#include "server/log.h"
#include "server/metadata/election.h"
#include "server/metadata/local_metadata.h"
#include "server/monitoring/metrics.h"
#include "server/secrets.h"
#include "server/shard/coordinator_link.h"
#include "server/shard/shard_pins.h"
#include "server/shard/shard_registry.h"
#include "server/state/default_directory.h"
#include "server/state/save_room.h"
#include "server/transport/lane_server.h"
#include "server/transport/listener.h"
#include "server/transport/rpc_server.h"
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

// A socket's path is made absolute, since trainers have other working directories.
Address Absolute(Address address) {
  std::error_code error;
  if (address.kind == Address::Kind::kUnixPath) {
    address.name = std::filesystem::absolute(address.name, error).string();
  }
  return address;
}

absl::StatusOr<std::string> OpenRoot(const std::string& path) {
  ZEROD_ASSIGN_OR_RETURN(std::string root, checkpoint::ResolveDirectory(path));
  const auto opened = io::Directory::Open(root, io::Directory::IfMissing::kCreate);
  ZEROD_RETURN_IF_ERROR(Annotate(opened.status(), "--checkpoint-root"));
  return root;
}

// Jobs may be waiting for this daemon, so a thread that hangs in a root's storage is left behind.
absl::StatusOr<std::vector<std::string>> OpenRoots(const std::vector<std::string>& paths) {
  constexpr std::chrono::seconds kPatience(10);
  std::vector<std::string> roots;
  for (const std::string& path : paths) {
    std::packaged_task open([path] { return OpenRoot(path); });
    std::future<absl::StatusOr<std::string>> root = open.get_future();
    std::thread(std::move(open)).detach();
    if (root.wait_for(kPatience) == std::future_status::ready) {
      ZEROD_ASSIGN_OR_RETURN(roots.emplace_back(), root.get());
      continue;
    }
    Log(LogLevel::kWarning, "the storage at --checkpoint-root ", path,
        " does not answer, so that path is taken to have no links");
    std::error_code ignored;
    std::filesystem::path plain = std::filesystem::absolute(path, ignored).lexically_normal();
    roots.push_back(plain.has_filename() ? plain : plain.parent_path());
  }
  return roots;
}

absl::StatusOr<Secrets> ReadSecrets(const DaemonOptions& options, bool is_exposed) {
  const CredentialFiles& files = options.credentials;
  if (is_exposed && !options.insecure && (files.tls_cert.empty() || files.token_file.empty())) {
    return Refused("other hosts could reach ", options.listen.ToString(), ", so it needs ",
                   files.token_file.empty() ? "--token-file" : "",
                   files.token_file.empty() && files.tls_cert.empty() ? ", " : "",
                   files.tls_cert.empty() ? "--tls-cert and --tls-key" : "",
                   "; or, on a network that you trust, --insecure");
  }
  for (const Address& member : options.etcd) {
    if (options.insecure || !options.etcd_credentials.tls_ca.empty() || StaysOnHost(member))
      continue;
    return Refused("etcd at ", member.ToString(),
                   " is beyond loopback, so it needs https and --etcd-ca; or, on a network that "
                   "you trust, --insecure");
  }
  return Secrets::Read(files, options.etcd_credentials);
}

struct OpenedState {
  std::unique_ptr<StateDirectory> directory;
  std::unique_ptr<SaveRoom> room;  // null if the daemon should have no directory
};

absl::StatusOr<OpenedState> OpenState(const DaemonOptions& options) {
  absl::StatusOr<std::string> path = options.state_dir;
  if (options.state_dir.empty()) {
    if (!options.state_home) return OpenedState();
    path = MakeDefaultDirectory(*options.state_home, Absolute(options.listen));
  }
  if (!path.ok()) {
    Log(LogLevel::kWarning,
        "it has no state directory, and refuses named jobs: ", path.status().message());
    return OpenedState{.room = std::make_unique<SaveRoom>(path.status())};
  }
  absl::StatusOr<std::unique_ptr<StateDirectory>> opened = StateDirectory::Open(*path);
  ZEROD_RETURN_IF_ERROR(Annotate(
      opened.status(), options.state_dir.empty() ? "the default --state-dir" : "--state-dir"));
  auto room = std::make_unique<SaveRoom>(opened->get());
  return OpenedState{*std::move(opened), std::move(room)};
}

// Adds a hint to a failure to start that may be due to saved shards which the user does not expect.
absl::Status WithStateHint(const absl::Status& status, const StateDirectory* state) {
  const bool may_be_cause = absl::IsFailedPrecondition(status) || absl::IsResourceExhausted(status);
  if (!may_be_cause || state == nullptr ||
      state->FilesEndingIn(kShardSuffix).value_or(std::vector<std::string>()).empty()) {
    return status;
  }
  return Fail(status.code(), status.message(), ". Its saved jobs are in ",
              state->directory().path(),
              "; to start without them, give it another --state-dir, or remove that directory");
}

}  // namespace

struct Daemon::Parts {
  void RegisterWithEtcd();
  CoordinatorLink::Find FindCoordinator(const Address& own);
  bool IsCoordinator() { return coordinator && (!election || coordinator->is_leader()); }
  // Returns nothing unless this daemon is the coordinator.
  std::optional<v1::ClusterStatus> DescribeCluster(const Caller& caller);

  // Returns the bytes that the nvme tier has moved. They rise during a long update or move.
  uint64_t DiskTraffic() const {
    return disks->meters().read_bytes + disks->meters().written_bytes;
  }
  absl::Status Depart();

  RpcServer::Methods Methods();
  v1::DaemonStatus DescribeSelf();
  v1::ClusterStatus DescribeAlone(const Caller& caller);
  absl::Status NotCoordinator() {
    return Refused("this daemon is not the coordinator; that is ", link.coordinator_address());
  }

  // Start supplies these, and all the rest is built from them.
  const DaemonOptions options;
  const Secrets secrets;
  const std::unique_ptr<StateDirectory> state;
  const std::unique_ptr<SaveRoom> save_room;
  const std::unique_ptr<Disks> disks;
  const std::unique_ptr<Gpus> gpus;
  const std::vector<std::string> roots;
  const int threads;

  const std::string id = state ? state->daemon_id() : RandomId();
  Address address;
  v1::Hello hello;
  std::atomic<bool> has_hello = false;  // Calls can arrive before `hello` is set.
  std::atomic<bool> is_stopping = false;
  std::atomic<uint64_t> save_steps = 0;
  AccessControl access{secrets.first_tokens(), options.insecure};
  MemoryBudget budget{options.memory_bytes};
  kernels::ThreadPool pool{threads};
  const Resources resources{budget,      pool,           disks.get(),
                            roots,       gpus.get(),     secrets.AsClient(),
                            state.get(), save_room.get()};
  ShardRegistry shards{resources};
  LaneServer lanes{id, shards, budget, *gpus, access, options.sysfs};
  CoordinatorLink link{shards, budget, *gpus};
  std::optional<CoordinatorService> coordinator;  // if this daemon is or may become that
  std::optional<Election> election;
  std::unique_ptr<Listener> shm;
  std::unique_ptr<RpcServer> rpc;
};

void Daemon::Parts::RegisterWithEtcd() {
  Election::Hooks hooks{
      .begin = [this](Leadership leadership) { return coordinator->Begin(std::move(leadership)); },
      .end = [this](const absl::Status& why) { coordinator->End(why); },
      .is_leader = [this] { return coordinator->is_leader(); },
      .on_registered = [this](const auto& ids) { coordinator->SetRegistered(ids); },
      .on_leader = [this](uint64_t number) { link.OnElection(number); }};
  election.emplace(EtcdOptions{options.etcd, options.etcd_prefix, secrets.ForEtcd()}, id,
                   options.lease, std::move(hooks));
}

CoordinatorLink::Find Daemon::Parts::FindCoordinator(const Address& own) {
  using Target = CoordinatorLink::Target;
  const Credentials credentials = secrets.AsClient();
  // The coordinator's own shards join like any others.
  const Address* const own_socket = rpc->own_socket();
  const Target self = own_socket != nullptr ? Target{*own_socket, {}} : Target{own, credentials};
  return [=, this](absl::Duration patience, const auto& check) -> absl::StatusOr<Target> {
    if (!coordinator) {
      ZEROD_ASSIGN_OR_RETURN(Address found,
                             rpc::LocateCoordinator(options.join, patience, check, credentials));
      return Target{std::move(found), credentials};
    }
    if (!election) return self;
    ZEROD_ASSIGN_OR_RETURN(const Election::Leader leader, election->AwaitLeader(Deadline::kSlice));
    if (leader.is_self) return Target{self.address, self.credentials, leader.election, true};
    ZEROD_ASSIGN_OR_RETURN(Address found, Address::Parse(leader.address));
    return Target{std::move(found), credentials, leader.election};
  };
}

std::optional<v1::ClusterStatus> Daemon::Parts::DescribeCluster(const Caller& caller) {
  std::optional<v1::ClusterStatus> status;
  if (coordinator) status = coordinator->Describe(caller);
  if (status && election && status->trouble().empty()) status->set_trouble(election->trouble());
  return status;
}

v1::DaemonStatus Daemon::Parts::DescribeSelf() {
  v1::DaemonStatus self = DescribeDaemon(hello);
  self.set_is_coordinator(IsCoordinator());
  self.set_memory_used_bytes(budget.limit_bytes() - budget.free_bytes());
  int index = 0;
  for (Card& card : gpus->cards()) {
    v1::GpuStatus& gpu = *self.mutable_gpus(index++);
    gpu.set_used_bytes(card.state.limit_bytes() - card.state.free_bytes());
    gpu.set_has_failed(card.has_failed);
  }
  return self;
}

v1::ClusterStatus Daemon::Parts::DescribeAlone(const Caller& caller) {
  v1::ClusterStatus status;
  status.set_is_partial(true);
  if (election) status.set_trouble(election->trouble());
  *status.add_daemons() = DescribeSelf();
  for (v1::JobStatus& job : shards.Describe()) {
    job.mutable_shards(0)->set_daemon_id(id);
    if (caller.MayReach(job.owner())) *status.add_jobs() = std::move(job);
  }
  return status;
}

RpcServer::Methods Daemon::Parts::Methods() {
  const auto to_coordinator = [this](auto accept) {
    return [this, accept](std::unique_ptr<rpc::Stream> stream, const Caller& caller) {
      coordinator ? (*coordinator.*accept)(std::move(stream), caller)
                  : stream->Finish(NotCoordinator());
    };
  };
  const auto locate = [this](const rpc::Message&, const Caller&) -> UnaryReply {
    v1::LocateReply reply;
    reply.set_protocol_version(kProtocolVersion);
    reply.set_version(Version());
    for (const std::string& feature : Features()) reply.add_features(feature);
    // Even a coordinator cannot serve trainers until its own shards have joined.
    const std::string joined = link.coordinator_address();
    if (joined.empty()) return Unavailable("it has joined no cluster yet");
    if (election) reply.set_election_s(absl::ToDoubleSeconds(3 * options.lease));
    if (election && !link.is_joined()) {
      const std::string trouble = election->trouble();
      reply.set_vacancy(trouble.empty() ? "it has no coordinator now"
                                        : "it has no coordinator: " + trouble);
      return rpc::Message(reply);
    }
    if (!IsCoordinator()) reply.set_coordinator_address(joined);
    return rpc::Message(reply);
  };
  const auto get_status = [this](const rpc::Message&, const Caller& caller) -> UnaryReply {
    if (!has_hello) return Unavailable("it is starting");
    const std::optional<v1::ClusterStatus> cluster = DescribeCluster(caller);
    return cluster ? rpc::Message(*cluster) : rpc::Message(DescribeAlone(caller));
  };
  const auto delete_job = [this](const rpc::Message& bytes, const Caller& caller) -> UnaryReply {
    if (!coordinator) return NotCoordinator();
    v1::DeleteJobRequest request;
    ZEROD_RETURN_IF_ERROR(bytes.Parse(request));
    ZEROD_RETURN_IF_ERROR(coordinator->DeleteJob(request, caller));
    return rpc::Message(v1::DeleteJobReply());
  };
  const auto drain = [this](const rpc::Message& bytes, const Caller& caller) -> UnaryReply {
    if (!coordinator) return NotCoordinator();
    v1::DrainRequest request;
    ZEROD_RETURN_IF_ERROR(bytes.Parse(request));
    ZEROD_ASSIGN_OR_RETURN(const v1::DrainReply reply, coordinator->Drain(request, caller));
    return rpc::Message(reply);
  };
  return {{rpc::kTrain, to_coordinator(&CoordinatorService::AcceptTrainer)},
          {rpc::kJoin, to_coordinator(&CoordinatorService::AcceptDaemon)},
          {rpc::kRead, to_coordinator(&CoordinatorService::AcceptReader)},
          {rpc::kTransfer, std::bind_front(&LaneServer::AcceptGrpc, &lanes)},
          {rpc::kPinShard, std::bind_front(AcceptShardPin, std::ref(shards), id)},
          {rpc::kLocate, Unary(locate)},
          {rpc::kGetStatus, Unary(get_status)},
          {rpc::kDeleteJob, Unary(delete_job)},
          {rpc::kDrain, Unary(drain)}};
}

absl::Status Daemon::Parts::Depart() {
  const absl::Duration timeout = options.shutdown_timeout;
  absl::Duration waited;
  uint64_t traffic = DiskTraffic();
  // A timeout may be shorter than the time between pings, so half of it is kept for parking.
  return link.Depart(timeout / 2, [&] {
    ++save_steps;  // This wait has its own deadline.
    const uint64_t before = std::exchange(traffic, DiskTraffic());
    const bool gets_further = link.TakeAwaitsStep() || before != traffic;
    waited = gets_further ? absl::ZeroDuration() : waited + Deadline::kSlice;
    // A fixed coordinator must also tell the other daemons to keep their shards.
    const bool risks_state = (coordinator && !election) || !shards.AreAllRecoverable();
    return waited < (risks_state ? timeout : std::min(timeout, options.lease));
  });
}

Daemon::Daemon(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const DaemonOptions& options,
                                                      const std::function<absl::Status()>& check) {
  ZEROD_ASSIGN_OR_RETURN(ListenCheck listen, CheckListenAddress(options.listen));
  ZEROD_ASSIGN_OR_RETURN(const Secrets secrets, ReadSecrets(options, !listen.local_only));
  ZEROD_ASSIGN_OR_RETURN(OpenedState state, OpenState(options));
  absl::StatusOr<std::unique_ptr<Disks>> disks = Disks::Open(options.nvme_dirs);
  ZEROD_RETURN_IF_ERROR(Annotate(disks.status(), "--nvme-dir"));
  absl::StatusOr<std::unique_ptr<Gpus>> gpus = Gpus::Open(options.gpus);
  ZEROD_RETURN_IF_ERROR(Annotate(gpus.status(), "--gpu"));
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> roots, OpenRoots(options.checkpoint_roots));
  const int threads = RunNearGpus(
      options.sysfs, options.near_gpus.empty() ? (*gpus)->PciAddresses() : options.near_gpus,
      options.threads);
  // NOLINTNEXTLINE(modernize-make-unique): not every compiler can initialize an aggregate so.
  std::unique_ptr<Parts> made(new Parts{options, secrets, std::move(state.directory),
                                        std::move(state.room), *std::move(disks), *std::move(gpus),
                                        roots, threads});
  std::unique_ptr<Daemon> daemon(new Daemon(std::move(made)));
  Parts& parts = *daemon->parts_;
  if (options.join.empty()) {
    parts.coordinator.emplace(Leases{options.lease, !options.is_private}, options.max_jobs);
  }
  if (!options.etcd.empty()) parts.RegisterWithEtcd();
  if (parts.state) {
    Log(LogLevel::kInfo, "its state directory is ", parts.state->directory().path());
    ZEROD_RETURN_IF_ERROR(WithStateHint(parts.shards.Load(check), parts.state.get()));
  }
  if (parts.coordinator && !parts.election) {  // It leads for as long as it lives.
    Leadership own{parts.state ? std::make_unique<LocalMetadata>(*parts.state) : nullptr,
                   parts.id.substr(0, kClusterIdLength)};
    ZEROD_RETURN_IF_ERROR(Annotate(parts.coordinator->Begin(std::move(own)), "--state-dir"));
  }
  ZEROD_ASSIGN_OR_RETURN(const Address shm_address, ShmAddress(options.socket_dir, parts.id));
  ZEROD_ASSIGN_OR_RETURN(parts.shm, Listener::Bind(shm_address, SOCK_SEQPACKET));
  parts.shm->Start({std::bind_front(&LaneServer::AcceptShm, &parts.lanes)});
  ZEROD_ASSIGN_OR_RETURN(
      parts.rpc, RpcServer::Start(options.listen, secrets.AsServer(), options.max_connections,
                                  parts.access, parts.Methods()));
  listen.lock = Descriptor();

  Address own = parts.address = Absolute(parts.rpc->address());
  if (listen.wildcard) {
    own.name = "127.0.0.1";  // ListenTcp binds both IP versions for either wildcard
    parts.address.name = HostName();
  }
  parts.address = options.advertise.value_or(parts.address);

  v1::Hello& hello = parts.hello;
  hello.set_protocol_version(kProtocolVersion);
  hello.set_version(Version());
  for (const std::string& feature : Features()) hello.add_features(feature);
  hello.set_has_tokens(parts.access.has_tokens());
  hello.set_metrics_address(options.metrics_address);
  hello.mutable_endpoint()->set_daemon_id(parts.id);
  hello.mutable_endpoint()->set_address(parts.address.ToString());
  hello.mutable_endpoint()->set_shm_address(shm_address.ToString());
  hello.mutable_endpoint()->set_is_coordinator(parts.coordinator && !parts.election);
  for (const Card& card : parts.gpus->cards()) {
    v1::Gpu& gpu = *hello.mutable_endpoint()->add_gpus();
    gpu.set_uuid(card.gpu.identity().uuid);
    gpu.set_model(card.gpu.identity().model);
    gpu.set_budget_bytes(card.budget_bytes);
    gpu.set_has_default_budget(options.gpus.budget_bytes.empty());
  }
  hello.set_boot_id(BootId());
  v1::Hello::Nccl& own_nccl = *hello.mutable_nccl();
  if (!parts.gpus->cards().empty()) {
    if (const absl::StatusOr<gpu::Nccl*> nccl = parts.gpus->LoadNccl(); nccl.ok()) {
      own_nccl.set_version((*nccl)->Version());
      own_nccl.set_host_id((*nccl)->HostId());
    }
  }
  hello.set_memory_budget_bytes(options.memory_bytes);
  hello.set_host(HostName());
  hello.set_pid(getpid());
  hello.set_threads(threads);
  hello.set_simd_target(std::string(kernels::SimdTarget()));
  hello.set_has_state_directory(parts.state != nullptr);
  hello.set_nvme_directories(options.nvme_dirs.size());
  hello.mutable_checkpoint_roots()->Add(roots.begin(), roots.end());
  parts.has_hello = true;
  if (parts.election) parts.election->Campaign(parts.address.ToString());
  const absl::Status joined = parts.link.Start(parts.FindCoordinator(own),
                                               parts.coordinator ? "the next one" : options.join,
                                               hello, options.join_timeout, check);
  ZEROD_RETURN_IF_ERROR(WithStateHint(Annotate(joined, "cannot join"), parts.state.get()));
  parts.rpc->SetServing(true);
  return daemon;
}

absl::Status Daemon::Save() {
  parts_->is_stopping = true;
  if (parts_->election) parts_->election->Withdraw();
  if (!parts_->state) {
    // Nothing is saved, but jobs that can go on without this daemon first finish their steps.
    const bool should_depart =
        parts_->election || (!parts_->coordinator && !parts_->shards.IsEmpty());
    if (should_depart && parts_->shards.AreAllRecoverable()) parts_->Depart().IgnoreError();
    return absl::OkStatus();
  }
  parts_->rpc->SetServing(false);
  absl::Status status = parts_->Depart();
  if (parts_->election) parts_->election->Resign();
  status.Update(parts_->shards.Save([&] {
    ++parts_->save_steps;
    return absl::OkStatus();
  }));
  return status;
}

uint64_t Daemon::SaveProgress() const { return parts_->save_steps + parts_->DiskTraffic(); }

Daemon::~Daemon() {
  if (parts_->rpc) parts_->rpc->SetServing(false);
  parts_->link.BeginStop();
  if (parts_->election) parts_->election->Stop();
  if (parts_->coordinator) parts_->coordinator->End(Unavailable("it was shut down"));
  parts_->link.Stop();
  parts_->shm.reset();
  parts_->lanes.Stop();
  parts_->rpc.reset();
}

const Address& Daemon::address() const { return parts_->address; }

int Daemon::threads() const { return parts_->threads; }

bool Daemon::IsReady() const { return parts_->link.is_joined() && !parts_->is_stopping; }

void Daemon::CheckAlive() const {
  if (parts_->coordinator) parts_->coordinator->IsNeeded();
  parts_->shards.IsEmpty();
  parts_->budget.free_bytes();
}

std::string Daemon::Metrics() const {
  const std::optional<v1::ClusterStatus> cluster = parts_->DescribeCluster(Caller());
  return RenderMetrics({parts_->DescribeSelf(), IsReady(), parts_->lanes.traffic(),
                        parts_->disks->meters(), parts_->access, parts_->secrets.Expiries(),
                        cluster ? &*cluster : nullptr, *parts_->resources.speculated_bytes});
}

void Daemon::Reload() {
  const auto report = [](const char* what, const absl::Status& status) {
    status.ok() ? Log(LogLevel::kInfo, "reloaded the ", what)
                : Log(LogLevel::kError, "the ", what, " stay as they were: ", status.message());
  };
  const Secrets& secrets = parts_->secrets;
  const bool has_certificates = !secrets.Expiries().empty();
  if (has_certificates) report("certificates", secrets.ReloadCertificates());
  if (secrets.first_tokens()) {
    absl::StatusOr<Tokens> tokens = secrets.ReadTokensAgain();
    const absl::Status status = tokens.status();
    if (status.ok()) parts_->access.Replace(*std::move(tokens));
    report("tokens", status);
  } else if (!has_certificates) {
    Log(LogLevel::kWarning, "nothing was reloaded: it has no --token-file and no certificates");
  }
}

bool Daemon::IsNeeded() const {
  return parts_->IsCoordinator() ? parts_->coordinator->IsNeeded() : !parts_->shards.IsEmpty();
}

}  // namespace zerod::server
