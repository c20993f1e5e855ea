#include "server/transport/device_buffers.h"

#include <algorithm>

#include "common/gpu/await.h"
#include "common/messages.h"
#include "common/text.h"

namespace zerod::server {

DeviceBuffers::~DeviceBuffers() {
  if (link_) {
    link_->Abort();
    card_.Note(link_->stream_failure()).IgnoreError();
  }
  card_.Release(std::move(memory_));
}

absl::Status DeviceBuffers::Allocate() {
  // A lane takes a quarter of what is left, so that there is some for those that come later.
  const size_t frames = card_.buffers.free_bytes() / 4 / buffers_ / kFrameBytes;
  const size_t each_bytes = std::clamp(frames * kFrameBytes, kFrameBytes, most_bytes_);
  const size_t bytes = buffers_ * each_bytes;
  ZEROD_ASSIGN_OR_RETURN(reservation_, card_.buffers.Reserve(bytes, absl::ZeroDuration()));
  ZEROD_ASSIGN_OR_RETURN(memory_, card_.Note(gpu().Allocate(bytes)));
  // The memory may have held another job's values.
  ZEROD_RETURN_IF_ERROR(card_.Zero(*stream_, {memory_.get(), bytes}));
  buffer_bytes_ = each_bytes;
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<DeviceBuffers>> DeviceBuffers::ForIpc(Gpus& gpus, const Shard& shard,
                                                                     const v1::Request& open,
                                                                     v1::Opened& opened) {
  const auto card = std::ranges::find_if(gpus.cards(), [&](const Card& each) {
    return each.gpu.identity().uuid == open.open().device().gpu();
  });
  if (card == gpus.cards().end()) return absl::NotFoundError("it does not have the trainer's GPU");
  if (shard.store().gpu_tier() == nullptr) return absl::NotFoundError("its state is on no GPU");
  if (card->has_failed) return Refused(card->gpu.Name(), " has failed in that daemon; restart it");
  std::unique_ptr<DeviceBuffers> made(
      new DeviceBuffers(*card, kLaneBuffers, shard.UsefulBufferBytes(kIpcBufferBytes)));
  ZEROD_ASSIGN_OR_RETURN(made->stream_, made->card_.Note(made->gpu().NewStream()));
  ZEROD_RETURN_IF_ERROR(made->Allocate());
  const std::string probe = RandomId();
  ZEROD_RETURN_IF_ERROR(made->stream_->Copy(
      made->memory_.get(), reinterpret_cast<const std::byte*>(probe.data()), probe.size()));
  ZEROD_RETURN_IF_ERROR(card->Note(gpu::Await(*made->stream_)));
  ZEROD_ASSIGN_OR_RETURN(*opened.mutable_ipc_handle(), card->gpu.Export(made->memory_.get()));
  opened.set_ipc_probe(probe);
  opened.set_device_buffer_bytes(made->buffer_bytes_);
  return made;
}

absl::StatusOr<std::unique_ptr<DeviceBuffers>> DeviceBuffers::ForNccl(Gpus& gpus,
                                                                      const Shard& shard,
                                                                      const v1::Request& open,
                                                                      v1::Opened& opened) {
  const v1::DeviceInfo& offer = open.open().device();
  if (gpus.cards().empty()) return absl::NotFoundError("it was started without --gpu");
  ZEROD_RETURN_IF_ERROR(CheckName("the version of NCCL", offer.nccl_version()));
  ZEROD_ASSIGN_OR_RETURN(gpu::Nccl* const nccl, gpus.LoadNccl());
  if (offer.nccl_version() != nccl->Version()) {
    return Refused("it has NCCL ", nccl->Version(), " and the trainer has ", offer.nccl_version(),
                   ", but they must be the same; give the daemon the trainer's libnccl.so.2 with "
                   "--nccl-library");
  }
  std::vector<Card*> others;
  for (Card& card : gpus.cards()) {
    if (IsAnotherGpuToNccl(offer, card.gpu.identity().uuid, nccl->HostId())) {
      others.push_back(&card);
    }
  }
  if (others.empty()) {
    return Refused(
        "it is on the same GPU as the trainer, and NCCL cannot put two ranks on one; "
        "use the shm transport, or give the daemon a GPU of its own");
  }
  std::erase_if(others, [](const Card* card) { return card->has_failed.load(); });
  if (others.empty()) return Refused("every GPU that it could use for that has failed; restart it");
  std::unique_ptr<DeviceBuffers> made(new DeviceBuffers(
      *others[open.member_id() % others.size()], 1, shard.UsefulBufferBytes(kNcclBufferBytes)));
  ZEROD_ASSIGN_OR_RETURN(made->stream_, made->card_.Note(made->gpu().NewStream()));
  made->nccl_ = nccl;
  made->link_.emplace(*nccl, made->gpu(), *made->stream_, /*rank=*/0,
                      std::min(gpu::kWorkTimeout, made->card_.release_timeout));
  opened.set_device_buffer_bytes(made->most_bytes_);
  return made;
}

DeviceBuffer DeviceBuffers::Buffer(uint64_t request) const {
  return {
      {memory_.get() + request % buffers_ * buffer_bytes_, buffer_bytes_}, &card_, stream_.get()};
}

absl::Status DeviceBuffers::DeviceCopy(const v1::DeviceCopy& copy, Lane& lane,
                                       const std::function<absl::Status()>& check) {
  if (!link_) return Invalid("a DeviceCopy needs a lane of the nccl transport");
  if (copy.bytes() == 0 || copy.bytes() > std::max(buffer_bytes_, kFrameBytes)) {
    return Invalid("a DeviceCopy cannot have ", copy.bytes(), " bytes");
  }
  const auto tell = [&lane](const absl::Status& status) {
    v1::Reply reply;
    if (!status.ok()) *reply.mutable_error() = ToProto(Unavailable(status.message()));
    return lane.Send(reply, {});
  };
  const auto hear = [&](absl::Duration timeout) -> absl::StatusOr<std::optional<absl::Status>> {
    ZEROD_RETURN_IF_ERROR(check());
    v1::Request request;
    ZEROD_ASSIGN_OR_RETURN(const std::optional<size_t> size, lane.Receive(request, {}, timeout));
    if (!size) return std::nullopt;
    if (!request.has_device_copy_end()) return Invalid("a request came within a DeviceCopy");
    return std::optional(FromProto(request.device_copy_end()));
  };

  if (buffer_bytes_ == 0) {
    if (const absl::Status status = Allocate(); !status.ok()) return tell(status);
  }
  absl::StatusOr<gpu::NcclLock> nccl_lock = gpu::LockNccl(gpu(), gpu::kNcclLockTimeout);
  if (!nccl_lock.ok()) return tell(nccl_lock.status());
  ZEROD_RETURN_IF_ERROR(check());
  v1::Reply go;
  if (copy.connect()) {
    const absl::StatusOr<std::string> id = nccl_->NewId();
    if (!id.ok()) return tell(id.status());
    go.set_nccl_id(*id);
    go.set_device_buffer_bytes(buffer_bytes_);
  }
  ZEROD_RETURN_IF_ERROR(lane.Send(go, {}));
  const gpu::NcclLink::Transfer transfer{
      .values = {memory_.get(), copy.bytes()}, .sends = !copy.to_daemon(), .id = go.nccl_id()};
  const auto result = link_->Run(*std::move(nccl_lock), transfer, {tell, hear});
  ZEROD_RETURN_IF_ERROR(card_.Note(link_->stream_failure()));
  ZEROD_ASSIGN_OR_RETURN(const gpu::NcclLink::Outcome outcome, result);
  // Each failure keeps the GPU from other lanes for a while, and its unused id keeps a socket open.
  constexpr int kMostFailures = 3;
  failures_in_a_row_ = outcome.failure.ok() ? 0 : failures_in_a_row_ + 1;
  if (failures_in_a_row_ < kMostFailures) return absl::OkStatus();
  return Refused(kMostFailures, " NCCL transfers in a row failed: ", outcome.failure.message());
}

}  // namespace zerod::server
