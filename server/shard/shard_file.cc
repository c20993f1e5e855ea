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

void ListSums(const Store& store, v1::StoredShard& header) {
  header.set_is_sealed(true);
  for (size_t index = 0; index < store.chunks().size(); ++index) {
    Chunk& chunk = store.chunks()[index];
    if (!chunk.Squares(header.stamp().attempt())) continue;
    v1::StoredShard::Sum& sum = *header.add_sums();
    sum.set_chunk(index);
    sum.set_staged_by(chunk.staged_by());
  }
}

uint64_t MostSavedBytes(const v1::CreateShard& description, const Store& store) {
  // The description is twice in the header, in the record, and in the record that replaces that
  // one.
  constexpr uint64_t kDescriptions = 4;
  constexpr uint64_t kSlackBytes = uint64_t{64} << 10;
  uint64_t bytes = kDescriptions * description.ByteSizeLong() + kSlackBytes;
  for (const Parcel& parcel : AllParcels(store)) bytes += PaddedBytes(parcel);
  if (!description.is_journaled()) return bytes;
  for (Chunk& chunk : store.chunks()) {
    if (chunk.tensor().kind() != v1::TENSOR_KIND_FROZEN) bytes += PaddedBytes({kMaster, {&chunk}});
  }
  return bytes;
}

absl::Status SaveShard(const StateDirectory& state, const v1::StoredShard& header,
                       const Store& store, const std::function<absl::Status()>& check) {
  const std::vector<Parcel> parcels = AllParcels(store);
  uint64_t total_bytes = 0;
  for (const Parcel& parcel : parcels) total_bytes += PaddedBytes(parcel);
  for (const v1::StoredShard::Sum& sum : header.sums()) {
    total_bytes += PaddedBytes({kMaster, {&store.chunks()[sum.chunk()]}});
  }
  const auto write = [&](AppendBytes append) {
    std::vector<std::byte> buffer;
    for (const Parcel& parcel : parcels) {
      ZEROD_RETURN_IF_ERROR(check());
      buffer.assign(PaddedBytes(parcel), std::byte{0});
      ZEROD_RETURN_IF_ERROR(Pack(store, parcel, kAlignmentBytes, buffer.data()));
      ZEROD_RETURN_IF_ERROR(append(buffer));
    }
    for (const v1::StoredShard::Sum& sum : header.sums()) {
      ZEROD_RETURN_IF_ERROR(check());
      Chunk& chunk = store.chunks()[sum.chunk()];
      buffer.assign(PaddedBytes({kMaster, {&chunk}}), std::byte{0});
      {
        ZEROD_ASSIGN_OR_RETURN(const Tier::Hold hold,
                               store.tier().Acquire({chunk.batch(), Only(kSumPlane)}));
        chunk.ReadSum(hold.blocks, buffer.data());
      }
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
  for (const v1::StoredShard::Sum& sum : header.sums()) {
    ZEROD_RETURN_IF_ERROR(check());
    const Store& store = shard->store();
    if (sum.chunk() >= store.chunks().size()) return absl::DataLossError(file + " is damaged");
    Chunk& chunk = store.chunks()[sum.chunk()];
    buffer.resize(PaddedBytes({kMaster, {&chunk}}));
    ZEROD_RETURN_IF_ERROR(reader.Read(buffer));
    ZEROD_ASSIGN_OR_RETURN(const Tier::Hold hold,
                           store.tier().Acquire({chunk.batch(), Only(kSumPlane), Only(kSumPlane)}));
    chunk.TakeSum(OnHost(), hold.blocks, header.stamp().attempt(), sum.staged_by(), buffer.data());
  }
  ZEROD_RETURN_IF_ERROR(reader.Finish());
  return shard;
}

}  // namespace zerod::server
