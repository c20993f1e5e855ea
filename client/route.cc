#include "client/route.h"

#include <sys/socket.h>

#include <algorithm>

#include "client/cuda_device.h"
#include "common/gpu/release.h"
#include "common/messages.h"
#include "common/os/unix_socket.h"
#include "common/security/local_daemon.h"
#include "common/security/tokens.h"

namespace zerod::client {
namespace {

// Longer than a daemon waits for memory, and then for a busy GPU.
constexpr absl::Duration kOpenTimeout = absl::Seconds(8);
constexpr absl::Duration kDeviceOpenTimeout = absl::Seconds(60);

constexpr char kHangMark[] = "zerod/device-hangs";

// The shm socket is held to the same rule as the daemon's own address.
absl::StatusOr<Descriptor> ConnectShm(const Address& shm, const v1::Endpoint& endpoint,
                                      const Credentials& credentials) {
  ZEROD_ASSIGN_OR_RETURN(const Address daemon, Address::Parse(endpoint.address()));
  ZEROD_ASSIGN_OR_RETURN(Descriptor socket, ConnectUnix(shm, SOCK_SEQPACKET));
  if (IsLocal(daemon)) ZEROD_RETURN_IF_ERROR(CheckDaemonUser(socket, credentials));
  return socket;
}

}  // namespace

absl::Status DeviceFailed(const absl::Status& status) {
  if (status.ok()) return status;
  const absl::Status failure =
      Fail(absl::StatusCode::kInternal, "the trainer's device failed: ", status.message());
  return absl::IsDeadlineExceeded(status) ? AsHang(failure) : failure;
}

absl::Status AsHang(absl::Status status) {
  status.SetPayload(kHangMark, {});
  return status;
}

bool IsHang(const absl::Status& status) { return status.GetPayload(kHangMark).has_value(); }

absl::StatusOr<Route> Route::Open(const v1::Endpoint& endpoint, const RouteOptions& options,
                                  v1::Request open, const Deadline& deadline) {
  Route first("daemon " + endpoint.address(), options);
  absl::Status status = first.Establish(endpoint, open, deadline);
  if (status.ok()) return first;
  // Another user may have taken the socket's name, if the daemon is on another host.
  if (!first.is_shm_ || !options.expects_proof || options.transport != Transport::kAuto ||
      absl::IsCancelled(status)) {
    return status;
  }
  Route second(first.name_, options);
  second.options_.transport = Transport::kGrpc;
  second.fallback_ = absl::StrCat("no shm with ", first.name_, ": ", status.message());
  ZEROD_RETURN_IF_ERROR(second.Establish(endpoint, std::move(open), deadline));
  return second;
}

absl::Status Route::Establish(const v1::Endpoint& endpoint, v1::Request open,
                              const Deadline& deadline) {
  const std::optional<Device::Cuda> cuda = options_.device ? options_.device->cuda() : std::nullopt;
  if (options_.transport == Transport::kNccl && !cuda) {
    return Refused("the nccl transport needs a trainer on a CUDA GPU");
  }
  ZEROD_RETURN_IF_ERROR(Dial(endpoint));
  const bool over_nccl = !is_shm_;
  const bool may_ask = over_nccl ? options_.transport != Transport::kGrpc : options_.cuda_ipc;
  if (options_.device) open.mutable_open()->set_buffer_bytes(kPinnedBufferBytes);
  open.mutable_open()->set_trainers(options_.trainers);
  if (const absl::StatusOr<gpu::Gpu*> gpu = cuda && is_shm_ ? FindGpu(*cuda) : nullptr;
      gpu.ok() && *gpu != nullptr) {
    open.mutable_open()->set_pci_address((*gpu)->identity().pci_address);
  }
  if (cuda && may_ask && (!endpoint.gpus().empty() || options_.transport == Transport::kNccl)) {
    const absl::StatusOr<v1::DeviceInfo> info = DeviceBuffers::Describe(*cuda, over_nccl);
    if (info.ok()) *open.mutable_open()->mutable_device() = *info;
    ZEROD_RETURN_IF_ERROR(FallBack(info.status()));
  }
  ZEROD_ASSIGN_OR_RETURN(const v1::Opened opened, Handshake(open, deadline));
  if (open.open().has_device()) {
    auto buffers = DeviceBuffers::Open(*cuda, over_nccl, opened, options_.health);
    ZEROD_RETURN_IF_ERROR(FallBack(buffers.status()));
    device_buffers_ = std::move(buffers).value_or(nullptr);
  }
  if (opened.device_buffer_bytes() > 0 && !device_buffers_) {
    // The daemon frees its buffers with the lane.
    open.mutable_open()->clear_device();
    ZEROD_RETURN_IF_ERROR(Dial(endpoint));
    ZEROD_RETURN_IF_ERROR(Handshake(open, deadline).status());
  }
  if (options_.device) {
    ZEROD_ASSIGN_OR_RETURN(pinned_, options_.device->Pin(lane_->buffers()));
    if (!pinned_ && fallback_.empty()) fallback_ = "no pinned memory for " + name_;
  }
  return absl::OkStatus();
}

absl::Status Route::Dial(const v1::Endpoint& endpoint) {
  const Transport transport = options_.transport;
  if (transport == Transport::kAuto || transport == Transport::kShm) {
    ZEROD_ASSIGN_OR_RETURN(const Address shm, Address::Parse(endpoint.shm_address()));
    absl::StatusOr<Descriptor> socket = ConnectShm(shm, endpoint, options_.credentials);
    if (is_shm_ = socket.ok(); is_shm_) {
      lane_ = MakeShmLane(*std::move(socket), LaneEnd::kTrainer);
      return absl::OkStatus();
    }
    if (transport == Transport::kShm) {
      return Refused("the shm transport cannot reach ", name_, " at ", shm.ToString(), " (",
                     socket.status().message(),
                     "); it needs the daemon on this host, and its --socket-dir if either is in a "
                     "container");
    }
  }
  ZEROD_ASSIGN_OR_RETURN(lane_, DialGrpcLane(endpoint.address(), options_.credentials));
  return absl::OkStatus();
}

absl::StatusOr<v1::Opened> Route::Handshake(v1::Request open, const Deadline& deadline) {
  const std::string& token = options_.credentials.token;
  if (is_shm_ && !token.empty()) open.mutable_open()->set_nonce(NewToken());
  v1::Reply reply;
  const auto ask = [&] {
    lane_->Send(open, {}).IgnoreError();  // the reply tells more
    const absl::Duration timeout = open.open().has_device() ? kDeviceOpenTimeout : kOpenTimeout;
    return AwaitReply(reply, {}, deadline.WithTimeout(timeout)).status();
  };
  ZEROD_RETURN_IF_ERROR(ask());
  if (!open.open().nonce().empty() && (options_.expects_proof || !reply.challenge().empty())) {
    const auto challenge = Challenge::OfShmLane(open.open().daemon_id(), open.stamp().job_id(),
                                                reply.challenge(), open.open().nonce());
    open.mutable_open()->set_proof(challenge.TrainersProof(token));
    if (!reply.challenge().empty()) ZEROD_RETURN_IF_ERROR(ask());
    if (!SameSecret(reply.opened().proof(), challenge.DaemonsProof(token))) {
      return Fail(absl::StatusCode::kUnauthenticated, "what listens at the shm socket of ", name_,
                  " does not know the token");
    }
  }
  const size_t buffer_bytes =
      std::clamp(reply.opened().buffer_bytes(), kFrameBytes, kPinnedBufferBytes);
  ZEROD_RETURN_IF_ERROR(Annotate(lane_->SetUpBuffers(buffer_bytes, kOpenTimeout), name_));
  return reply.opened();
}

absl::Status Route::FallBack(const absl::Status& why) {
  if (why.ok()) return why;
  if (options_.transport == Transport::kNccl) {
    return Refused("the nccl transport cannot reach ", name_, ": ", why.message());
  }
  // NOT_FOUND is a daemon that has nothing to offer this trainer.
  if (!absl::IsNotFound(why)) {
    fallback_ =
        absl::StrCat("no ", is_shm_ ? "CUDA IPC" : "NCCL", " with ", name_, ": ", why.message());
  }
  return absl::OkStatus();
}

Transport Route::transport() const {
  return is_shm_ ? Transport::kShm : device_buffers_ ? Transport::kNccl : Transport::kGrpc;
}

absl::Status Route::Lost(const absl::Status& status) const {
  return status.ok() ? status : Unavailable("lost ", name_, " (", status.message(), ")");
}

absl::StatusOr<size_t> Route::AwaitReply(v1::Reply& reply, std::span<std::byte> buffer,
                                         Deadline deadline) {
  while (true) {
    const auto received = lane_->Receive(reply, buffer, Deadline::kSlice);
    if (!received.ok()) {
      return buffer.empty()
                 ? Unavailable("cannot reach ", name_, " (", received.status().message(), ")")
                 : Lost(received.status());
    }
    if (received->has_value()) {
      ZEROD_RETURN_IF_ERROR(Annotate(zerod::FromProto(reply.error()), name_));
      return **received;
    }
    ZEROD_RETURN_IF_ERROR(deadline.Continue(name_));
  }
}

absl::StatusOr<gpu::NcclLink::Outcome> Route::CopyOverNccl(size_t bytes, bool to_daemon) {
  auto outcome = device_buffers_->DeviceCopy(*lane_, bytes, to_daemon);
  ZEROD_RETURN_IF_ERROR(DeviceFailed(device_buffers_->stream_failure()));
  ZEROD_RETURN_IF_ERROR(Lost(outcome.status()));
  return outcome;
}

absl::Status Route::Connect(bool to_daemon) {
  if (!device_buffers_ || device_buffers_->connected()) return absl::OkStatus();
  ZEROD_ASSIGN_OR_RETURN(const auto outcome, CopyOverNccl(kPieceAlignmentBytes, to_daemon));
  ZEROD_RETURN_IF_ERROR(FallBack(outcome.failure));
  if (outcome.failure.ok()) return absl::OkStatus();
  return DeviceFailed(gpu::Release(std::move(device_buffers_), gpu::kReleaseTimeout));
}

absl::Status Route::DeviceCopy(size_t bytes, bool to_daemon) {
  if (transport() != Transport::kNccl) return absl::OkStatus();
  ZEROD_ASSIGN_OR_RETURN(const auto outcome, CopyOverNccl(bytes, to_daemon));
  return Lost(outcome.failure);
}

}  // namespace zerod::client
