#include "server/transport/lane_server.h"

#include <algorithm>
#include <system_error>
#include <vector>

#include "common/deadline.h"
#include "common/gpu/release.h"
#include "common/messages.h"
#include "common/os/numa.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::server {
namespace {

constexpr size_t kMaxLanes = 8192;
constexpr absl::Duration kOpenTimeout = absl::Seconds(5);
// How soon an idle lane finds that its job, its member or its snapshot is gone.
constexpr absl::Duration kIdleCheck = absl::Milliseconds(500);

absl::Status Answer(Lane& lane, const absl::Status& status,
                    std::span<const std::byte> payload = {}) {
  v1::Reply reply;
  if (!status.ok()) *reply.mutable_error() = ToProto(status);
  return lane.Send(reply, payload);
}

void Refuse(Lane& lane, const absl::Status& status) { Answer(lane, status).IgnoreError(); }

// Larger buffers are optional, so a lane takes only an eighth of the memory that the job can spare.
size_t MostBufferBytes(const v1::Open& open, uint64_t free_bytes) {
  const uint64_t spare_bytes = free_bytes - std::min(free_bytes, StagingBytes(open.trainers()));
  return std::min(open.buffer_bytes(), spare_bytes / 8 / kLaneBuffers);
}

}  // namespace

void LaneServer::AcceptShm(Descriptor socket) {
  const bool is_served = access_.ServesUserAt(socket.get());
  std::unique_ptr<Lane> lane = MakeShmLane(std::move(socket), LaneEnd::kDaemon);
  is_served ? Accept(std::move(lane), {shm_}) : Refuse(*lane, AccessControl::WrongUser());
}

void LaneServer::AcceptGrpc(std::unique_ptr<rpc::Stream> stream, const Caller& caller) {
  Accept(MakeGrpcLane(std::move(stream), LaneEnd::kDaemon), {grpc_, caller});
}

void LaneServer::Accept(std::unique_ptr<Lane> lane, Binding binding) {
  absl::MutexLock lock(&mutex_);
  connections_.remove_if([](Connection& connection) {
    if (!connection.lane) connection.thread.join();
    return !connection.lane;
  });
  if (stopped_) return Refuse(*lane, Unavailable("it is shutting down"));
  const absl::Status full = absl::ResourceExhaustedError("it cannot take another connection");
  if (connections_.size() >= kMaxLanes) {
    access_.NoteTooManyConnections();
    return Refuse(*lane, full);
  }
  Connection& connection = connections_.emplace_back(Connection{std::move(lane)});
  try {
    connection.thread = std::thread([this, &connection, binding = std::move(binding)]() mutable {
      Run(connection.lane, std::move(binding));
      absl::MutexLock lock(&mutex_);
      connection.lane.reset();
    });
  } catch (const std::system_error&) {  // out of threads
    Refuse(*connection.lane, full);
    connections_.pop_back();
  }
}

void LaneServer::Stop() {
  std::list<Connection> connections;
  {
    absl::MutexLock lock(&mutex_);
    stopped_ = true;
    for (Connection& connection : connections_) {
      if (connection.lane) connection.lane->Close();
    }
    connections.swap(connections_);
  }
  for (Connection& connection : connections) connection.thread.join();
}

void LaneServer::Run(const std::shared_ptr<Lane>& shared_lane, Binding binding) {
  Lane& lane = *shared_lane;
  const size_t hung_before = gpus_.CountHung();
  absl::Status end = Open(shared_lane, binding);
  if (end.ok()) end = Serve(lane, binding);
  Refuse(lane, end);
  // Exported memory must outlive the trainer's mapping of it, which goes before its socket.
  for (v1::Request request; binding.device && binding.device->is_exported();) {
    const auto received = lane.Receive(request, lane.Buffer(0), kIdleCheck);
    if (!received.ok()) break;
    if (received->has_value()) Refuse(lane, end);
  }
  if (binding.card == nullptr) return;
  // The buffers may also have served the shard's other GPUs.
  if (gpus_.CountHung() == hung_before && !binding.card->Hangs()) {
    binding.device.reset();
    binding.card->Release(std::move(binding.pinned));
    if (!binding.card->hangs) return;
  }
  gpu::Abandon(std::make_shared<Binding>(std::move(binding)));
  gpu::Abandon(lane.ExportBuffers());
}

absl::Status LaneServer::Open(const std::shared_ptr<Lane>& shared_lane, Binding& binding) {
  Lane& lane = *shared_lane;
  v1::Request& request = binding.open;
  Deadline deadline(kOpenTimeout);
  ZEROD_RETURN_IF_ERROR(lane.Receive(request, {}, deadline).status());
  if (!request.has_open()) return Invalid("the first request must be Open");
  if (request.open().daemon_id() != daemon_id_) {
    return absl::NotFoundError("another daemon answers at this address");
  }
  v1::Reply reply;
  v1::Opened& opened = *reply.mutable_opened();
  if (!binding.caller) {
    ZEROD_ASSIGN_OR_RETURN(binding.caller, Authenticate(shared_lane, request, opened, deadline));
  }
  const std::shared_ptr<Shard> shard = shards_.Find(request.stamp().job_id());
  if (!shard) return absl::NotFoundError("it has no shard of the job");
  if (!binding.caller->MayReach(shard->owner())) {
    return absl::PermissionDeniedError("the job belongs to another token");
  }
  if (request.from_daemon() && !binding.caller->is_admin) {
    return absl::PermissionDeniedError("only an admin's token may open a daemon's lane");
  }
  // The thread moves before the buffers are made, so that they are on that NUMA node too.
  RunOnlyOn(CpusNear(sysfs_, {&request.open().pci_address(), 1}));
  binding.shard = shard;
  ZEROD_ASSIGN_OR_RETURN(binding.reservation,
                         budget_.Reserve(binding.transport.footprint_bytes, kReservePatience));
  size_t buffer_bytes = shard->UsefulBufferBytes(std::min(
      binding.transport.most_buffer_bytes, MostBufferBytes(request.open(), budget_.free_bytes())));
  if (!budget_.Grow(binding.reservation, kLaneBuffers * buffer_bytes - kLaneBytes)) {
    buffer_bytes = kFrameBytes;
  }

  opened.set_buffer_bytes(buffer_bytes);
  if (request.open().has_device() && request.snapshot() == 0) {
    auto device = binding.transport.make_device_buffers(gpus_, *shard, request, opened);
    if (!device.ok()) *opened.mutable_device_error() = ToProto(device.status());
    binding.device = std::move(device).value_or(nullptr);
  }
  if (request.snapshot() == 0) {  // A reader's buffers get no copies from a GPU.
    binding.card = binding.device ? &binding.device->card() : shard->store().WorkingCard();
  }
  ZEROD_RETURN_IF_ERROR(lane.Send(reply, {}));
  ZEROD_RETURN_IF_ERROR(lane.SetUpBuffers(buffer_bytes, kOpenTimeout));
  if (binding.card != nullptr)
    binding.pinned = binding.card->gpu.Pin(lane.buffers()).value_or(nullptr);
  return absl::OkStatus();
}

absl::StatusOr<Caller> LaneServer::Authenticate(const std::shared_ptr<Lane>& lane,
                                                v1::Request& request, v1::Opened& opened,
                                                Deadline& deadline) {
  const std::string daemons_nonce = NewToken();
  const std::string trainers_nonce = request.open().nonce();
  if (access_.has_tokens() && !trainers_nonce.empty()) {
    v1::Reply question;
    question.set_challenge(daemons_nonce);
    ZEROD_RETURN_IF_ERROR(lane->Send(question, {}));
    ZEROD_RETURN_IF_ERROR(lane->Receive(request, {}, deadline).status());
  }
  const auto challenge =
      Challenge::OfShmLane(daemon_id_, request.stamp().job_id(), daemons_nonce, trainers_nonce);
  ZEROD_ASSIGN_OR_RETURN(Caller caller, access_.Admit(challenge, request.open().proof(),
                                                      "the shm socket", *opened.mutable_proof()));
  access_.Watch(caller, lane, [&lane = *lane] { lane.Close(); });
  return caller;
}

absl::Status LaneServer::Serve(Lane& lane, const Binding& binding) {
  absl::Status ended = absl::NotFoundError("the job has ended");
  const auto check_wanted = [&] {
    const std::shared_ptr<Shard> shard = binding.shard.lock();
    if (!shard) return ended;
    if (!shard->IsLaneObsolete(binding.open)) return absl::OkStatus();
    return absl::AbortedError(binding.open.snapshot() != 0 ? "the snapshot has ended"
                                                           : "the trainer is no longer a member");
  };
  const auto check_running = [this] {
    return stopped_ ? Unavailable("it is shutting down") : absl::OkStatus();
  };
  v1::Request request;
  std::vector<ResolvedPiece> scratch;
  for (uint64_t served = 0;;) {
    const std::span<std::byte> buffer = lane.Buffer(served);
    ZEROD_ASSIGN_OR_RETURN(const std::optional<size_t> received,
                           lane.Receive(request, buffer, kIdleCheck));
    if (!received) {
      ZEROD_RETURN_IF_ERROR(check_wanted());
      continue;
    }
    if (request.from_daemon() != binding.open.from_daemon()) {
      return Invalid("a request and its lane's Open differ in from_daemon");
    }
    if (request.has_device_copy() && binding.device) {
      ZEROD_RETURN_IF_ERROR(binding.device->DeviceCopy(request.device_copy(), lane, check_wanted));
      continue;
    }
    const std::shared_ptr<Shard> shard = binding.shard.lock();
    if (!shard) return ended;
    const auto device = binding.device ? binding.device->Buffer(served) : DeviceBuffer();
    const absl::StatusOr<size_t> reply_bytes = shard->Serve(
        request, buffer, *received, scratch, check_running, binding.device ? &device : nullptr);
    if (reply_bytes.ok() && !scratch.empty()) {
      Traffic& traffic =
          request.on_device() ? binding.transport.device_traffic : binding.transport.host_traffic;
      (request.has_fetch() ? traffic.sent_bytes : traffic.received_bytes) +=
          scratch.back().end_bytes;
    }
    ZEROD_RETURN_IF_ERROR(
        Answer(lane, reply_bytes.status(), buffer.first(reply_bytes.value_or(0))));
    ++served;
  }
}

}  // namespace zerod::server
