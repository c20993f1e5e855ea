#include "server/shard/shard_file.h"

#include "common/status.h"
#include "server/shard/block_slice.h"
#include "server/state/state_file.h"

namespace zerod::server {
namespace {

// This alignment is part of the file's format.
constexpr size_t kAlignmentBytes = 64;

// Returns the slices that follow the header, in the file's order: the state, and then each sum.
std::vector<BlockSlice> StoredSlices(const Store& store, const v1::StoredShard& header) {
  std::vector<Chunk*> chunks;
  for (Chunk& chunk : store.chunks()) chunks.push_back(&chunk);
  std::vector<BlockSlice> slices = SliceState(std::move(chunks));
  for (const v1::StoredShard::Sum& sum : header.sums()) {
    slices.push_back({kSum, {&store.chunks()[sum.chunk()]}});
  }
  return slices;
}

size_t PaddedBytes(const BlockSlice& slice) {
  return AlignUp(slice.SizeBytes(kAlignmentBytes), kAlignmentBytes);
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
  // The description is stored twice in the header, in the job's record, and in the record that
  // replaces that one.
  constexpr uint64_t kDescriptions = 4;
  constexpr uint64_t kSlackBytes = uint64_t{64} << 10;
  uint64_t bytes = kDescriptions * description.ByteSizeLong() + kSlackBytes;
  for (const BlockSlice& slice : StoredSlices(store, {})) bytes += PaddedBytes(slice);
  if (!description.is_journaled()) return bytes;
  for (Chunk& chunk : store.chunks()) {
    if (chunk.tensor().kind() != v1::TENSOR_KIND_FROZEN) bytes += PaddedBytes({kSum, {&chunk}});
  }
  return bytes;
}

absl::Status SaveShard(const StateDirectory& state, const v1::StoredShard& header,
                       const Store& store, const std::function<absl::Status()>& check) {
  const std::vector<BlockSlice> slices = StoredSlices(store, header);
  uint64_t total_bytes = 0;
  for (const BlockSlice& slice : slices) total_bytes += PaddedBytes(slice);
  const auto write = [&](AppendBytes append) {
    std::vector<std::byte> buffer;
    for (const BlockSlice& slice : slices) {
      ZEROD_RETURN_IF_ERROR(check());
      buffer.assign(PaddedBytes(slice), std::byte{0});
      ZEROD_RETURN_IF_ERROR(slice.Pack(store, kAlignmentBytes, buffer.data()));
      ZEROD_RETURN_IF_ERROR(append(buffer));
    }
    return absl::OkStatus();
  };
  return WriteStateFile(state.directory(), StateDirectory::ShardFile(header.stamp().job_id()),
                        header, total_bytes, write);
}

absl::StatusOr<std::shared_ptr<Shard>> LoadShard(const std::string& file,
                                                 const Resources& resources,
                                                 const Shard::Tell& tell, v1::StoredShard& header,
                                                 const std::function<absl::Status()>& check) {
  ZEROD_ASSIGN_OR_RETURN(StateFileReader reader,
                         StateFileReader::Open(resources.state->directory(), file, header));
  const v1::Stamp& stamp = header.stamp();
  ZEROD_ASSIGN_OR_RETURN(auto shard, Shard::Create(stamp, header.shard(), resources, tell));
  Store& store = shard->store();
  for (const v1::StoredShard::Sum& sum : header.sums()) {
    if (sum.chunk() >= store.chunks().size()) return absl::DataLossError(file + " is damaged");
    store.chunks()[sum.chunk()].TagSum(stamp.attempt(), sum.staged_by());
  }
  std::vector<std::byte> buffer;
  for (const BlockSlice& slice : StoredSlices(store, header)) {
    ZEROD_RETURN_IF_ERROR(check());
    buffer.resize(PaddedBytes(slice));
    ZEROD_RETURN_IF_ERROR(reader.Read(buffer));
    ZEROD_RETURN_IF_ERROR(slice.Unpack(store, kAlignmentBytes, buffer.data()));
  }
  ZEROD_RETURN_IF_ERROR(reader.Finish());
  return shard;
}

}  // namespace zerod::server
