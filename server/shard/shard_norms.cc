// A shard's parts of the norms that a decision needs: the gradient's, and those of each tensor.
// And the checksums by which copies are compared.
#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "common/hash.h"
#include "server/exact_sum.h"
#include "server/shard/parallel.h"
#include "server/shard/shard.h"

namespace zerod::server {
namespace {

namespace cuda = kernels::cuda;

// Null if the chunk is on no GPU.
const double* TilesOf(const Store& store, const Chunk& chunk, const Arithmetic::Squares& squares) {
  const GpuTier::Share* const share = store.GpuShareOf(chunk.batch());
  return share == nullptr ? nullptr : &share->host_tiles[squares.index * cuda::kTiles];
}

float Finite(float value) {
  return std::isfinite(value) ? value : std::numeric_limits<float>::max();
}

}  // namespace

absl::StatusOr<v1::Measurement> Shard::Measure(uint64_t attempt, const v1::Measure& command) {
  gate_.ClosePushes();
  const auto measure = [&](Arithmetic& on, size_t batch, const Blocks& blocks) {
    for (Chunk& chunk : store_->ChunksOf(batch)) {
      if (chunk.NeedsMeasuring(attempt)) chunk.Measure(on, blocks);
    }
  };
  GpuWork work(store_->gpu_tier());
  StartOnGpus(work, measure, /*downloads=*/true);
  std::vector<size_t> due;
  for (Chunk& chunk : store_->chunks()) {
    if (!chunk.NeedsMeasuring(attempt)) continue;
    if (due.empty() || due.back() != chunk.batch()) due.push_back(chunk.batch());
  }
  if (!due.empty()) {
    ZEROD_RETURN_IF_ERROR(TryInParallel(pool_, due.size(), [&](size_t i) {
      ZEROD_ASSIGN_OR_RETURN(const Tier::Hold hold,
                             store_->tier().Acquire({due[i], Only(kSumPlane)}));
      measure(OnHost(), due[i], hold.blocks);
      return absl::OkStatus();
    }));
  }
  ZEROD_RETURN_IF_ERROR(work.Await());

  ExactSum squares;
  TensorSet pushed;
  TensorSet not_finite;
  for (Chunk& chunk : store_->chunks()) {
    const std::optional<Arithmetic::Squares> own = chunk.Squares(attempt);
    if (!own || !chunk.is_primary()) continue;
    pushed.Add(chunk.tensor_id());
    if (!chunk.tensor().trainable()) continue;
    const double* const tiles = TilesOf(*store_, chunk, *own);
    const float value = tiles != nullptr ? cuda::AddTiles(tiles, chunk.elements()) : own->value;
    std::isfinite(value) ? squares.Add(value) : not_finite.Add(chunk.tensor_id());
  }
  v1::Measurement measurement;
  measurement.mutable_sum_of_squares()->Add(squares.limbs.begin(), squares.limbs.end());
  *measurement.mutable_pushed() = pushed.ToProto();
  *measurement.mutable_not_finite() = not_finite.ToProto();
  ZEROD_RETURN_IF_ERROR(AddChecksums(command, measurement));
  return measurement;
}

absl::Status Shard::AddChecksums(const v1::Measure& command, v1::Measurement& measurement) const {
  const std::span<Chunk> all = store_->chunks();
  const auto first = static_cast<int64_t>(command.first_chunk());
  Hasher hasher;
  for (auto chunk = std::ranges::lower_bound(all, first, {}, &Chunk::number);
       chunk != all.end() && static_cast<uint64_t>(chunk->number() - first) < command.chunks();
       ++chunk) {
    if (chunk->role() == Chunk::Role::kFilling) continue;
    ZEROD_ASSIGN_OR_RETURN(const Tier::Hold hold,
                           store_->tier().Acquire({chunk->batch(), ~Only(kSumPlane)}));
    const ArrayId end =
        chunk->tensor().trainable() ? store_->layout().rule().slots_size() : kMaster;
    for (ArrayId array = kWeights; array < end; ++array) {
      const std::span<const std::byte> values = chunk->Values(hold.blocks, array);
      hasher.Add(values.data(), values.size());
    }
    v1::Measurement::Checksum& checksum = *measurement.add_checksums();
    checksum.set_chunk(chunk->number());
    checksum.set_value(hasher.Finish());
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::TensorNorms> Shard::Probe(const v1::Update& update) {
  ZEROD_ASSIGN_OR_RETURN(const UpdateInputs inputs,
                         UpdateInputs::Create(store_->layout(), update, /*is_probe=*/true));
  const auto is_probed = [&](const Chunk& chunk) {
    return chunk.is_primary() && chunk.tensor().trainable() &&
           inputs.tensors.Has(chunk.tensor_id());
  };
  const auto probe = [&](Arithmetic& on, size_t batch, const Blocks& blocks) {
    for (Chunk& chunk : store_->ChunksOf(batch)) {
      if (is_probed(chunk)) chunk.Probe(on, blocks, inputs);
    }
  };
  std::vector<Access> pass = PassToUpdate(inputs.tensors);
  for (Access& access : pass) access.written.reset();
  store_->tier().BeginPass(pass);
  GpuWork work(store_->gpu_tier());
  StartOnGpus(work, probe, /*downloads=*/true);
  ZEROD_RETURN_IF_ERROR(TryInParallel(pool_, pass.size(), [&](size_t batch) {
    if (store_->GpuShareOf(batch) != nullptr) return absl::OkStatus();
    ZEROD_ASSIGN_OR_RETURN(const Tier::Hold hold, store_->tier().Acquire(pass[batch]));
    probe(OnHost(), batch, hold.blocks);
    return absl::OkStatus();
  }));
  ZEROD_RETURN_IF_ERROR(work.Await());

  std::map<uint32_t, std::pair<ExactSum, ExactSum>> sums;
  for (Chunk& chunk : store_->chunks()) {
    if (!is_probed(chunk)) continue;
    const Arithmetic::Squares own = chunk.Probed();
    const double* const tiles = TilesOf(*store_, chunk, own);
    const kernels::ProbedSquares squares =
        tiles != nullptr ? cuda::AddProbeTiles(tiles, chunk.elements()) : own.probed;
    auto& [weights, direction] = sums[chunk.tensor_id()];
    weights.Add(Finite(squares.weights));
    direction.Add(Finite(squares.direction));
  }
  v1::TensorNorms norms;
  for (const auto& [tensor, sum] : sums) {
    v1::TensorNorms::Part& part = *norms.add_parts();
    part.set_tensor(tensor);
    part.mutable_weight_squares()->Add(sum.first.limbs.begin(), sum.first.limbs.end());
    part.mutable_direction_squares()->Add(sum.second.limbs.begin(), sum.second.limbs.end());
  }
  return norms;
}

}  // namespace zerod::server
