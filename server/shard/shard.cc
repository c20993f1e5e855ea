// A shard's creation, and the coordinator's commands.
#include "server/shard/shard.h"

#include <cmath>

#include "common/messages.h"
#include "common/rules.h"
#include "common/status.h"
#include "common/tensor_set.h"
#include "server/exact_sum.h"

namespace zerod::server {

absl::StatusOr<std::shared_ptr<Shard>> Shard::Create(const v1::Stamp& stamp,
                                                     const v1::CreateShard& create,
                                                     MemoryBudget& budget,
                                                     kernels::ThreadPool& pool) {
  ZEROD_ASSIGN_OR_RETURN(Layout layout, Layout::Create(create.spec()));
  ZEROD_ASSIGN_OR_RETURN(const ChunkOwners owners, ChunkOwners::Create(layout, create.placement()));
  std::shared_ptr<Shard> shard(new Shard(std::move(layout), budget, pool));
  const std::vector<TensorLayout>& tensors = shard->layout_.tensors();
  const auto for_each_own = [&](const auto& visit) {
    for (uint32_t id = 0; id < tensors.size(); ++id) {
      for (int64_t index = 0; index < tensors[id].chunks(); ++index) {
        if (owners.Of(tensors[id].first_chunk() + index) == create.daemon()) visit(id, index);
      }
    }
  };

  constexpr int64_t kTaskElements = 1 << 17;
  std::vector<ChunkFootprint> footprints;
  int64_t in_task = kTaskElements;
  for_each_own([&](uint32_t id, int64_t index) {
    const int64_t elements = tensors[id].ChunkElements(index);
    footprints.emplace_back(shard->layout_, tensors[id], elements);
    shard->numbers_.push_back(tensors[id].first_chunk() + index);
    if (in_task >= kTaskElements) {
      shard->task_ends_.emplace_back();
      in_task = 0;
    }
    in_task += elements;
    shard->task_ends_.back() = footprints.size();
  });
  if (footprints.empty()) return Invalid("the placement gives this daemon no chunk");
  ZEROD_ASSIGN_OR_RETURN(shard->tier_, CpuTier::Create(footprints, budget, pool));

  shard->chunks_ = std::make_unique<Chunk[]>(footprints.size());
  size_t next = 0;
  for_each_own([&](uint32_t id, int64_t index) {
    shard->chunks_[next].Bind(id, tensors[id], index, shard->tier_[next]);
    ++next;
  });
  shard->update_counts_.resize(tensors.size());
  shard->gate_ =
      std::make_unique<Gate>(stamp, shard->task_ends_.size(), absl::Seconds(create.lease_s()));
  return shard;
}

template <typename Visit>
void Shard::ForEachChunkOf(size_t task, const Visit& visit) {
  for (size_t i = task == 0 ? 0 : task_ends_[task - 1]; i < task_ends_[task]; ++i) {
    visit(chunks_[i]);
  }
}

absl::Status Shard::SetRoster(const v1::Stamp& stamp, const v1::Roster& roster) {
  gate_->Advance(stamp, roster);
  absl::Status status = undo_.Revert(layout_, TensorSet(roster.revert()));
  if (!status.ok()) gate_->Shut();
  if (roster.writers().empty()) {
    undo_.Clear();
    if (!roster.members().empty()) has_weights_ = true;
  }
  gate_->FinishAll();
  return status;
}

v1::Measurement Shard::Measure(uint64_t attempt) {
  gate_->ClosePushes();
  ExactSum squares;
  TensorSet pushed;
  TensorSet not_finite;
  for (size_t i = 0; i < numbers_.size(); ++i) {
    const std::optional<float> measured = chunks_[i].Measure(attempt);
    if (!measured) continue;
    pushed.Add(chunks_[i].tensor_id());
    std::isfinite(*measured) ? squares.Add(*measured) : not_finite.Add(chunks_[i].tensor_id());
  }
  v1::Measurement measurement;
  measurement.mutable_sum_of_squares()->Add(squares.limbs.begin(), squares.limbs.end());
  *measurement.mutable_pushed() = pushed.ToProto();
  *measurement.mutable_not_finite() = not_finite.ToProto();
  return measurement;
}

absl::Status Shard::Update(const v1::Stamp& stamp, const v1::Update& update) {
  const TensorSet tensors(update.tensors());
  if (!tensors.Within(layout_.tensors().size()) ||
      static_cast<uint32_t>(update.groups_size()) != layout_.groups()) {
    return Invalid("the update does not fit the job");
  }
  std::vector<Hyperparameters> groups;
  for (const v1::Hyperparameters& group : update.groups()) {
    ZEROD_RETURN_IF_ERROR(CheckHyperparameters(layout_.rule(), group));
    groups.push_back(FromProto(group));
  }
  for (uint32_t tensor : tensors.Ids()) ++update_counts_[tensor];

  gate_->Advance(stamp, update.roster());
  pool_.ParallelFor(task_ends_.size(), [&](size_t task) {
    ForEachChunkOf(task, [&](Chunk& chunk) {
      const uint32_t id = chunk.tensor_id();
      if (!tensors.Has(id)) return;
      const TensorLayout& tensor = layout_.tensors()[id];
      if (!tensor.trainable()) return chunk.CommitBuffer(update.attempt(), update.buffer_source());
      chunk.Update(update.attempt(), groups[tensor.group()], update.sum_factor(),
                   update_counts_[id]);
    });
    gate_->FinishTask(task);
  });
  return absl::OkStatus();
}

}  // namespace zerod::server
