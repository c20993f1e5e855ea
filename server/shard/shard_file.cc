#include "server/shard/shard_file.h"

#include "common/status.h"
#include "server/shard/parcels.h"
#include "server/state/state_file.h"

namespace zerod::server {
namespace {

// Part of the file's format.
constexpr size_t kAlignmentBytes = 64;

std::vector<Parcel> AllParcels(const Store& store) {
  return CutParcels(store.layout(), Select(store.chunks(), [](const Chunk&) { return true; }));
}

size_t PaddedBytes(const Parcel& parcel) {
  return AlignUp(parcel.SizeBytes(kAlignmentBytes), kAlignmentBytes);
}

}  // namespace

absl::Status SaveShard(const StateDirectory& state, const v1::StoredShard& header,
                       const Store& store, const std::function<absl::Status()>& check) {
  const std::vector<Parcel> parcels = AllParcels(store);
  uint64_t total_bytes = 0;
  for (const Parcel& parcel : parcels) total_bytes += PaddedBytes(parcel);
  const auto write = [&](AppendBytes append) {
    std::vector<std::byte> buffer;
    for (const Parcel& parcel : parcels) {
      ZEROD_RETURN_IF_ERROR(check());
      buffer.assign(PaddedBytes(parcel), std::byte{0});
      ZEROD_RETURN_IF_ERROR(Pack(store, parcel, kAlignmentBytes, buffer.data()));
      ZEROD_RETURN_IF_ERROR(append(buffer));
    }
    return absl::OkStatus();
  };
  return WriteStateFile(state.directory(), StateDirectory::ShardFile(header.stamp().job_id()),
                        header, total_bytes, write);
}

absl::StatusOr<std::shared_ptr<Shard>> LoadShard(const StateDirectory& state,
                                                 const std::string& file,
                                                 const Resources& resources,
                                                 const Shard::Tell& tell, v1::StoredShard& header,
                                                 const std::function<absl::Status()>& check) {
  ZEROD_ASSIGN_OR_RETURN(StateFileReader reader,
                         StateFileReader::Open(state.directory(), file, header));
  ZEROD_ASSIGN_OR_RETURN(std::shared_ptr<Shard> shard,
                         Shard::Create(header.stamp(), header.shard(), resources, tell));
  std::vector<std::byte> buffer;
  for (const Parcel& parcel : AllParcels(shard->store())) {
    ZEROD_RETURN_IF_ERROR(check());
    buffer.resize(PaddedBytes(parcel));
    ZEROD_RETURN_IF_ERROR(reader.Read(buffer));
    ZEROD_RETURN_IF_ERROR(Unpack(shard->store(), parcel, kAlignmentBytes, buffer.data()));
  }
  ZEROD_RETURN_IF_ERROR(reader.Finish());
  return shard;
}

}  // namespace zerod::server
