#include "server/shard/passes.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "common/hash.h"
#include "common/messages.h"
#include "server/exact_sum.h"

namespace zerod::server {
namespace {

float Finite(float value) {
  return std::isfinite(value) ? value : std::numeric_limits<float>::max();
}

// Returns an access for every batch. It is empty for a batch that has no chunk of these tensors.
std::vector<Access> PassToUpdate(const Store& store, const TensorSet& tensors) {
  std::vector<Access> pass;
  pass.reserve(store.batches());
  for (size_t batch = 0; batch < store.batches(); ++batch) {
    Access& access = pass.emplace_back(Access{.batch = batch, .in_pass = true});
    bool leaves_some = false;
    for (const Chunk& chunk : store.ChunksOf(batch)) {
      const bool is_updated = tensors.Has(chunk.tensor_id());
      if (is_updated) access |= chunk.AccessToUpdate();
      leaves_some |= !is_updated;
    }
    if (leaves_some) access.read |= access.written;
  }
  return pass;
}

// The coordinator compares the copies of a chunk by these checksums.
absl::Status AddChecksums(const Store& store, const v1::Measure& command,
                          v1::Measurement& measurement) {
  const std::span<Chunk> all = store.chunks();
  const auto first = static_cast<int64_t>(command.first_chunk());
  Hasher hasher;
  std::vector<std::byte> values;
  for (auto chunk = std::ranges::lower_bound(all, first, {}, &Chunk::number);
       chunk != all.end() && static_cast<uint64_t>(chunk->number() - first) < command.chunks();
       ++chunk) {
    if (chunk->role() == Chunk::Role::kFilling) continue;
    ZEROD_ASSIGN_OR_RETURN(const Tier::Loan loan,
                           store.tier().Acquire({chunk->batch(), ~Only(kSum)}));
    const TensorLayout& tensor = chunk->tensor();
    const ArrayId end = tensor.trainable() ? EndOfArrays(tensor) : kMaster;
    for (ArrayId array = kWeights; array < end; ++array) {
      values.resize(chunk->SizeBytes(array));
      chunk->CopyTo(loan.blocks, array, values.data());
      hasher.Add(values.data(), values.size());
    }
    v1::Measurement::Checksum& checksum = *measurement.add_checksums();
    checksum.set_chunk(chunk->number());
    checksum.set_value(hasher.Finish());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Measurement> MeasureSums(const Store& store, Executor& executor,
                                            uint64_t attempt, const v1::Measure& command) {
  std::vector<Access> pass;
  for (Chunk& chunk : store.chunks()) {
    if (!pass.empty() && pass.back().batch == chunk.batch()) continue;
    if (chunk.NeedsMeasuring(attempt)) pass.push_back(chunk.AccessToRead(kSum));
  }
  ZEROD_RETURN_IF_ERROR(
      executor.Inspect(pass, [&](Chunk& chunk, Arithmetic& on, const Blocks& blocks) {
        if (chunk.NeedsMeasuring(attempt)) chunk.Measure(on, blocks);
      }));

  ExactSum squares;
  std::map<uint32_t, ExactSum> of_tensor;
  TensorSet pushed;
  TensorSet not_finite;
  TensorSet not_a_number;
  TensorSet with_result;
  TensorSet without_result;
  for (Chunk& chunk : store.chunks()) {
    if (!chunk.is_primary()) continue;
    const std::optional<Arithmetic::Squares> own = chunk.Squares(attempt);
    if (own) pushed.Add(chunk.tensor_id());
    if (!chunk.tensor().trainable()) continue;
    // A chunk without a sum lacks a result too, since the update would set its master to zero.
    const bool takes_result = chunk.tensor().rule().takes_results;
    const bool has_result = takes_result && own && chunk.is_replaced();
    if (takes_result) (has_result ? with_result : without_result).Add(chunk.tensor_id());
    if (!own) continue;
    const float value = executor.SumOfSquares(chunk, *own);
    if (!std::isfinite(value)) {
      not_finite.Add(chunk.tensor_id());
      if (std::isnan(value)) not_a_number.Add(chunk.tensor_id());
    } else if (!has_result) {
      squares.Add(value);
      if (command.by_tensor()) of_tensor[chunk.tensor_id()].Add(value);
    }
  }
  v1::Measurement measurement;
  for (const auto& [tensor, sum] : of_tensor) {
    v1::Measurement::OfTensor& own = *measurement.add_of_tensors();
    own.set_tensor(tensor);
    own.mutable_sum_of_squares()->Add(sum.limbs.begin(), sum.limbs.end());
  }
  measurement.mutable_sum_of_squares()->Add(squares.limbs.begin(), squares.limbs.end());
  *measurement.mutable_pushed() = pushed.ToProto();
  *measurement.mutable_not_finite() = not_finite.ToProto();
  if (!not_a_number.Empty()) *measurement.mutable_not_a_number() = not_a_number.ToProto();
  *measurement.mutable_with_result() = with_result.ToProto();
  *measurement.mutable_without_result() = without_result.ToProto();
  ZEROD_RETURN_IF_ERROR(AddChecksums(store, command, measurement));
  return measurement;
}

absl::Status ReviseSums(const Store& store, Executor& executor, uint64_t attempt,
                        const v1::Revision& revision) {
  ZEROD_RETURN_IF_ERROR(CheckRevision(store.layout(), revision));
  const TensorSet cleared(revision.cleared());
  const std::vector<Hyperparameters> edits = [&] {
    std::vector<Hyperparameters> all;
    for (const v1::SumEdit& edit : revision.edits()) {
      all.emplace_back(Assign{edit.factor(), edit.low(), edit.high()});
    }
    return all;
  }();
  std::vector<const Hyperparameters*> edit_of(store.layout().tensors().size());
  for (int i = 0; i < revision.edits_size(); ++i) {
    for (const uint32_t id : TensorSet(revision.edits(i).tensors()).Ids()) edit_of[id] = &edits[i];
  }
  // Backups get the primaries' sums again at the next measurement.
  const auto is_edited = [&](const Chunk& chunk) {
    return chunk.is_primary() && edit_of[chunk.tensor_id()] != nullptr;
  };
  std::vector<Access> pass;
  for (Chunk& chunk : store.chunks()) {
    if (cleared.Has(chunk.tensor_id())) chunk.MoveSum(attempt, 0);
    if (!is_edited(chunk) || (!pass.empty() && pass.back().batch == chunk.batch())) continue;
    pass.push_back(chunk.AccessToWrite(kSum));
  }
  return executor.Inspect(pass, [&](Chunk& chunk, Arithmetic& on, const Blocks& blocks) {
    if (is_edited(chunk)) chunk.EditSum(on, blocks, attempt, *edit_of[chunk.tensor_id()]);
  });
}

absl::StatusOr<v1::TensorNorms> ProbeNorms(const Store& store, Executor& executor,
                                           const UpdateInputs& inputs) {
  const auto is_probed = [&](const Chunk& chunk) {
    return chunk.is_primary() && chunk.tensor().trainable() &&
           chunk.tensor().rule().needs_tensor_norms && inputs.tensors.Has(chunk.tensor_id());
  };
  std::vector<Access> pass = PassToUpdate(store, inputs.tensors);
  for (Access& access : pass) access.written.reset();
  ZEROD_RETURN_IF_ERROR(
      executor.Inspect(pass, [&](Chunk& chunk, Arithmetic& on, const Blocks& blocks) {
        if (is_probed(chunk)) chunk.Probe(on, blocks, inputs);
      }));

  std::map<uint32_t, std::pair<ExactSum, ExactSum>> sums;
  for (Chunk& chunk : store.chunks()) {
    if (!is_probed(chunk)) continue;
    const kernels::ProbedSquares squares = executor.ProbedSquares(chunk, chunk.Probed());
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

absl::Status ApplyUpdate(const Store& store, Executor& executor, const UpdateInputs& inputs,
                         uint64_t next_attempt, absl::FunctionRef<bool(size_t)> chosen,
                         Executor::OnBatchDone on_done) {
  const auto update = [&](Chunk& chunk, Arithmetic& on, const Blocks& blocks) {
    if (inputs.tensors.Has(chunk.tensor_id())) chunk.Update(on, blocks, inputs);
  };
  std::vector<Access> pass = PassToUpdate(store, inputs.tensors);
  std::erase_if(pass, [&](const Access& access) { return !chosen(access.batch); });
  return executor.Change(pass, update, [&](size_t batch) {
    bool keeps_any = false;
    for (Chunk& chunk : store.ChunksOf(batch)) {
      if (!inputs.kept.Has(chunk.tensor_id())) continue;
      chunk.MoveSum(inputs.attempt, next_attempt);
      keeps_any = true;
    }
    if (!keeps_any) store.tier().Discard(batch, kSum);
    on_done(batch);
  });
}

}  // namespace zerod::server
