#include "client/device_buffers.h"

#include <algorithm>

#include "client/cuda_device.h"
#include "common/gpu/await.h"
#include "common/messages.h"

namespace zerod::client {

absl::StatusOr<v1::DeviceInfo> DeviceBuffers::Describe(Device::Cuda cuda, bool over_nccl) {
  v1::DeviceInfo info;
  ZEROD_ASSIGN_OR_RETURN(*info.mutable_gpu(), CudaUuid(cuda));
  if (!over_nccl) return info;
  ZEROD_ASSIGN_OR_RETURN(const gpu::Nccl* const nccl, RuntimeOf(cuda).LoadNccl(""));
  info.set_nccl_version(nccl->Version());
  info.set_nccl_host_id(nccl->HostId());
  return info;
}

absl::StatusOr<std::unique_ptr<DeviceBuffers>> DeviceBuffers::Open(
    Device::Cuda cuda, bool over_nccl, const v1::Opened& opened,
    std::function<absl::Status()> health) {
  ZEROD_RETURN_IF_ERROR(zerod::FromProto(opened.device_error()));
  if (opened.device_buffer_bytes() < kFrameBytes ||
      opened.device_buffer_bytes() > kIpcBufferBytes) {
    return Refused("it offers no buffers on a GPU");
  }
  ZEROD_ASSIGN_OR_RETURN(gpu::Gpu* const gpu, FindGpu(cuda));
  std::unique_ptr<DeviceBuffers> buffers(new DeviceBuffers(*gpu));
  buffers->health_ = std::move(health);
  buffers->buffer_bytes_ = opened.device_buffer_bytes();
  ZEROD_ASSIGN_OR_RETURN(buffers->stream_, gpu->NewStream());
  if (over_nccl) {
    ZEROD_ASSIGN_OR_RETURN(gpu::Nccl* const nccl, RuntimeOf(cuda).LoadNccl(""));
    buffers->link_.emplace(*nccl, *gpu, *buffers->stream_, /*rank=*/1);
  } else {
    ZEROD_ASSIGN_OR_RETURN(buffers->memory_, gpu->Import(opened.ipc_handle()));
    ZEROD_RETURN_IF_ERROR(buffers->Probe(opened.ipc_probe()));
  }
  return buffers;
}

absl::Status DeviceBuffers::Probe(const std::string& expected) {
  std::string found(expected.size(), '\0');
  ZEROD_RETURN_IF_ERROR(
      stream_->Copy(reinterpret_cast<std::byte*>(found.data()), memory_.get(), found.size()));
  ZEROD_RETURN_IF_ERROR(gpu::Await(*stream_));
  return found == expected ? absl::OkStatus() : Refused("its handle led to other memory");
}

std::span<std::byte> DeviceBuffers::Buffer(uint64_t request) const {
  return {memory_.get() + (link_ ? 0 : request % kLaneBuffers * buffer_bytes_), buffer_bytes_};
}

absl::StatusOr<Device::Event> DeviceBuffers::StartCopies(std::span<const Device::Copy> copies) {
  using kernels::cuda::kMaxTaskBytes;
  tasks_.clear();
  for (const auto& [to, from, bytes] : copies) {
    for (size_t done = 0; done < bytes; done += kMaxTaskBytes) {
      tasks_.push_back(
          {to + done, from + done, static_cast<uint32_t>(std::min(kMaxTaskBytes, bytes - done))});
    }
  }
  return gpu::EndOf(*stream_, stream_->Launch(tasks_));
}

absl::StatusOr<gpu::NcclLink::Outcome> DeviceBuffers::DeviceCopy(Lane& lane, size_t bytes,
                                                                 bool to_daemon) {
  if (!memory_) {  // Most lanes of a team never carry a chunk.
    absl::StatusOr<gpu::Memory> memory = gpu_.Allocate(buffer_bytes_);
    if (!memory.ok()) return gpu::NcclLink::Outcome{memory.status()};
    memory_ = *std::move(memory);
  }
  const bool was_connected = link_->connected();
  ZEROD_ASSIGN_OR_RETURN(gpu::NcclLink::Outcome outcome, TryCopy(lane, bytes, to_daemon));
  if (outcome.failure.ok() || !was_connected || !stream_failure().ok()) return outcome;
  return TryCopy(lane, bytes, to_daemon);
}

absl::StatusOr<gpu::NcclLink::Outcome> DeviceBuffers::TryCopy(Lane& lane, size_t bytes,
                                                              bool to_daemon) {
  const auto tell = [&lane](const absl::Status& status) {
    v1::Request request;
    *request.mutable_device_copy_end() = zerod::ToProto(status);
    return lane.Send(request, {});
  };
  const auto hear = [&](absl::Duration timeout) -> absl::StatusOr<std::optional<absl::Status>> {
    if (health_) ZEROD_RETURN_IF_ERROR(health_());
    v1::Reply reply;
    ZEROD_ASSIGN_OR_RETURN(const std::optional<size_t> size, lane.Receive(reply, {}, timeout));
    if (!size) return std::nullopt;
    absl::Status theirs = zerod::FromProto(reply.error());
    if (!theirs.ok() && !absl::IsUnavailable(theirs)) return theirs;  // the lane's last message
    return std::optional(theirs);
  };

  ZEROD_ASSIGN_OR_RETURN(gpu::NcclLock nccl_lock, gpu::LockNccl(gpu_, gpu::kNcclLockTimeout));
  v1::Request request;
  request.mutable_device_copy()->set_bytes(bytes);
  request.mutable_device_copy()->set_to_daemon(to_daemon);
  request.mutable_device_copy()->set_connect(!link_->connected());
  ZEROD_RETURN_IF_ERROR(lane.Send(request, {}));
  v1::Reply go;
  Deadline deadline(gpu::kNcclLockTimeout + gpu::kTransferTimeout, health_);
  ZEROD_RETURN_IF_ERROR(lane.Receive(go, {}, deadline).status());
  const absl::Status refusal = zerod::FromProto(go.error());
  if (absl::IsUnavailable(refusal)) return gpu::NcclLink::Outcome{refusal};
  ZEROD_RETURN_IF_ERROR(refusal);
  if (request.device_copy().connect()) {
    buffer_bytes_ = std::clamp(go.device_buffer_bytes(), kFrameBytes, buffer_bytes_);
  }
  return link_->Run(std::move(nccl_lock), {{memory_.get(), bytes}, to_daemon, go.nccl_id()},
                    {tell, hear});
}

}  // namespace zerod::client
