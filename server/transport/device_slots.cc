#include "server/transport/device_slots.h"

#include <algorithm>

#include "common/gpu/await.h"
#include "common/messages.h"
#include "common/text.h"

namespace zerod::server {

DeviceSlots::~DeviceSlots() {
  if (link_) {
    link_->Abort();
    card_.Note(link_->stream_failure()).IgnoreError();
  }
  card_.Release(std::move(memory_));
}

absl::Status DeviceSlots::Allocate() {
  // A lane takes a quarter of what is left, so that there is some for those that come later.
  const size_t frames = card_.slots.free_bytes() / 4 / slots_ / kFrameBytes;
  const size_t each_bytes = std::clamp(frames * kFrameBytes, kFrameBytes, most_bytes_);
  const size_t bytes = slots_ * each_bytes;
  ZEROD_ASSIGN_OR_RETURN(reservation_, card_.slots.Reserve(bytes, absl::ZeroDuration()));
  ZEROD_ASSIGN_OR_RETURN(memory_, card_.Note(gpu().Allocate(bytes)));
  // It may have held another job's values.
  ZEROD_RETURN_IF_ERROR(card_.Zero(*stream_, {memory_.get(), bytes}));
  slot_bytes_ = each_bytes;
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<DeviceSlots>> DeviceSlots::ForIpc(Gpus& gpus, const Shard& shard,
                                                                 const v1::Request& open,
                                                                 v1::Opened& opened) {
  const auto card = std::ranges::find_if(gpus.cards(), [&](const Card& each) {
    return each.gpu.identity().uuid == open.open().device().gpu();
  });
  if (card == gpus.cards().end()) return absl::NotFoundError("it does not have the trainer's GPU");
  if (!shard.UsesGpus()) return absl::NotFoundError("its state is on no GPU");
  if (card->has_failed) return Refused(card->gpu.Name(), " has failed in that daemon; restart it");
  std::unique_ptr<DeviceSlots> made(
      new DeviceSlots(*card, kLaneSlots, shard.UsefulSlotBytes(kIpcSlotBytes)));
  ZEROD_ASSIGN_OR_RETURN(made->stream_, made->card_.Note(made->gpu().NewStream()));
  ZEROD_RETURN_IF_ERROR(made->Allocate());
  const std::string probe = RandomId();
  ZEROD_RETURN_IF_ERROR(made->stream_->Copy(
      made->memory_.get(), reinterpret_cast<const std::byte*>(probe.data()), probe.size()));
  ZEROD_RETURN_IF_ERROR(card->Note(gpu::Await(*made->stream_)));
  ZEROD_ASSIGN_OR_RETURN(*opened.mutable_ipc_handle(), card->gpu.Export(made->memory_.get()));
  opened.set_ipc_probe(probe);
  opened.set_device_slot_bytes(made->slot_bytes_);
  return made;
}

absl::StatusOr<std::unique_ptr<DeviceSlots>> DeviceSlots::ForNccl(Gpus& gpus, const Shard& shard,
                                                                  const v1::Request& open,
                                                                  v1::Opened& opened) {
  const v1::DeviceOffer& offer = open.open().device();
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
  std::unique_ptr<DeviceSlots> made(new DeviceSlots(*others[open.member_id() % others.size()], 1,
                                                    shard.UsefulSlotBytes(kNcclSlotBytes)));
  ZEROD_ASSIGN_OR_RETURN(made->stream_, made->card_.Note(made->gpu().NewStream()));
  made->nccl_ = nccl;
  made->link_.emplace(*nccl, made->gpu(), *made->stream_, /*rank=*/0,
                      std::min(gpu::kWorkTimeout, made->card_.release_timeout));
  opened.set_device_slot_bytes(made->most_bytes_);
  return made;
}

Shard::DeviceSlot DeviceSlots::Slot(uint64_t request) const {
  return {{memory_.get() + request % slots_ * slot_bytes_, slot_bytes_}, &card_, stream_.get()};
}

absl::Status DeviceSlots::Move(const v1::Move& move, Lane& lane,
                               const std::function<absl::Status()>& check) {
  if (!link_) return Invalid("a Move needs a lane of the nccl transport");
  if (move.bytes() == 0 || move.bytes() > std::max(slot_bytes_, kFrameBytes)) {
    return Invalid("a Move cannot have ", move.bytes(), " bytes");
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
    if (!request.has_moved()) return Invalid("a request came within a Move");
    return std::optional(FromProto(request.moved()));
  };

  if (slot_bytes_ == 0) {
    if (const absl::Status status = Allocate(); !status.ok()) return tell(status);
  }
  absl::StatusOr<gpu::Turn> turn = gpu::TakeTurn(gpu(), gpu::kTurnTimeout);
  if (!turn.ok()) return tell(turn.status());
  ZEROD_RETURN_IF_ERROR(check());
  v1::Reply go;
  if (move.connect()) {
    const absl::StatusOr<std::string> id = nccl_->NewId();
    if (!id.ok()) return tell(id.status());
    go.set_nccl_id(*id);
    go.set_device_slot_bytes(slot_bytes_);
  }
  ZEROD_RETURN_IF_ERROR(lane.Send(go, {}));
  const gpu::NcclLink::Transfer transfer{
      .values = {memory_.get(), move.bytes()}, .sends = !move.to_daemon(), .id = go.nccl_id()};
  const auto result = link_->Run(*std::move(turn), transfer, {tell, hear});
  ZEROD_RETURN_IF_ERROR(card_.Note(link_->stream_failure()));
  ZEROD_ASSIGN_OR_RETURN(const gpu::NcclLink::Outcome outcome, result);
  // Each keeps the GPU from other lanes for a while, and an id that nobody used keeps a socket.
  constexpr int kMostFailures = 3;
  failures_in_a_row_ = outcome.failure.ok() ? 0 : failures_in_a_row_ + 1;
  if (failures_in_a_row_ < kMostFailures) return absl::OkStatus();
  return Refused(kMostFailures, " NCCL transfers in a row failed: ", outcome.failure.message());
}

}  // namespace zerod::server
