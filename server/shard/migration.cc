#include "server/shard/migration.h"

#include <algorithm>

#include "common/address.h"
#include "common/messages.h"
#include "common/rpc/methods.h"
#include "server/shard/parcels.h"
#include "zerod/v1/shard.pb.h"

namespace zerod::server {
namespace {

// The donor may still be at the last step's update.
constexpr absl::Duration kFetchTimeout = absl::Minutes(10);

absl::StatusOr<size_t> AwaitReply(Lane& lane, std::span<std::byte> slot, Deadline deadline) {
  v1::Reply reply;
  ZEROD_ASSIGN_OR_RETURN(const size_t bytes, lane.Receive(reply, slot, deadline));
  ZEROD_RETURN_IF_ERROR(FromProto(reply.error()));
  return bytes;
}

v1::Request FetchOf(const Parcel& parcel, const Layout& layout, const v1::Stamp& stamp) {
  v1::Request request;
  *request.mutable_stamp() = stamp;
  request.mutable_fetch()->set_slot(parcel.array == kMaster ? "master"
                                                            : layout.rule().slots(parcel.array));
  for (const Chunk* chunk : parcel.chunks) {
    v1::Piece& piece = *request.add_pieces();
    piece.set_tensor(chunk->tensor_id());
    piece.set_chunk(chunk->index());
    piece.set_dtype(static_cast<v1::DType>(ArrayDType(chunk->tensor(), parcel.array)));
  }
  return request;
}

absl::Status FetchFrom(Lane& lane, const v1::Endpoint& donor, const v1::Stamp& stamp,
                       std::span<const Parcel> parcels, Store& store, const Deadline& deadline,
                       absl::Duration open_timeout) {
  v1::Request open;
  *open.mutable_stamp() = stamp;
  open.mutable_open()->set_daemon_id(donor.daemon_id());
  lane.Send(open, {}).IgnoreError();  // the reply tells more
  ZEROD_RETURN_IF_ERROR(AwaitReply(lane, {}, deadline.WithTimeout(open_timeout)).status());
  ZEROD_RETURN_IF_ERROR(lane.SetUpSlots(kFrameBytes, open_timeout));
  for (size_t sent = 0, answered = 0; answered < parcels.size(); ++answered) {
    ZEROD_RETURN_IF_ERROR(deadline.Check());
    for (; sent < std::min(parcels.size(), answered + kLaneSlots); ++sent) {
      ZEROD_RETURN_IF_ERROR(lane.Send(FetchOf(parcels[sent], store.layout(), stamp), {}));
    }
    const std::span<std::byte> slot = lane.Slot(answered);
    ZEROD_ASSIGN_OR_RETURN(const size_t bytes, AwaitReply(lane, slot, deadline));
    if (bytes != parcels[answered].SizeBytes(kPieceAlignmentBytes)) {
      return Unavailable("it answered with the wrong number of bytes");
    }
    ZEROD_RETURN_IF_ERROR(Unpack(store, parcels[answered], kPieceAlignmentBytes, slot.data()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Lane>> DialGrpcLane(const v1::Endpoint& daemon,
                                                   const Credentials& credentials) {
  ZEROD_ASSIGN_OR_RETURN(const Address address, Address::Parse(daemon.address()));
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<rpc::Stream> stream,
                         rpc::Dial(address, rpc::kTransfer, credentials));
  return MakeGrpcLane(std::move(stream), LaneEnd::kTrainer);
}

absl::Status FetchFromDonors(Store& store, const v1::Stamp& stamp, const v1::CreateShard& create,
                             MemoryBudget& budget, const DialLane& dial,
                             const std::function<absl::Status()>& check) {
  ZEROD_ASSIGN_OR_RETURN(const ChunkOwners owners,
                         ChunkOwners::Create(store.layout(), create.donors()));
  const v1::Endpoint& self = create.placement().daemons(static_cast<int>(create.daemon()));
  for (int index = 0; index < create.donors().daemons_size(); ++index) {
    const v1::Endpoint& donor = create.donors().daemons(index);
    if (donor.daemon_id() == self.daemon_id()) continue;
    const std::vector<Parcel> parcels = CutParcels(store, [&](const Chunk& chunk) {
      return owners.Of(chunk.tensor().first_chunk() + chunk.index()) ==
             static_cast<uint32_t>(index);
    });
    if (parcels.empty()) continue;
    ZEROD_ASSIGN_OR_RETURN(const MemoryBudget::Reservation slots,
                           budget.Reserve(kGrpcLaneFootprintBytes, kReservePatience));
    absl::StatusOr<std::unique_ptr<Lane>> lane = dial(donor);
    const absl::Status status =
        lane.ok() ? FetchFrom(**lane, donor, stamp, parcels, store, Deadline(kFetchTimeout, check),
                              absl::Seconds(create.lease_s()))
                  : lane.status();
    ZEROD_RETURN_IF_ERROR(Annotate(
        status, absl::StrCat("daemon ", self.address(), " cannot fetch from ", donor.address())));
  }
  return absl::OkStatus();
}

}  // namespace zerod::server
