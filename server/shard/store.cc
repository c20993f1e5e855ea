#include "server/shard/store.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/status.h"
#include "server/tiers/cpu_tier.h"
#include "server/tiers/nvme_tier.h"

namespace zerod::server {
namespace {

// Returns how many chunks the daemon has a copy of, and the highest GPU that any of them is on.
std::pair<size_t, uint32_t> CountCopies(const v1::Placement& placement, uint32_t daemon) {
  std::pair<size_t, uint32_t> found;
  for (const v1::Placement::Range& range : placement.ranges()) {
    if (range.daemon() == daemon || std::ranges::count(range.backups(), daemon) > 0 ||
        std::ranges::count(range.filling(), daemon) > 0) {
      found = {found.first + range.chunks(), std::max(found.second, range.gpu())};
    }
  }
  return found;
}

// Returns the predecessor's chunk that a new store's chunk continues, or null if it had none.
absl::StatusOr<const Chunk*> FindSource(const v1::CreateShard& create, uint32_t tensor_id,
                                        uint32_t index, const Store* predecessor) {
  if (predecessor == nullptr) return nullptr;
  const bool is_move = create.has_donors();
  if (!is_move && std::cmp_greater_equal(tensor_id, create.sources_size()))
    return Invalid("a tensor has no source");
  const int64_t source = is_move ? int64_t{tensor_id} : create.sources(static_cast<int>(tensor_id));
  if (source < 0) return nullptr;
  ZEROD_ASSIGN_OR_RETURN(const TensorLayout* tensor, predecessor->layout().Find(source));
  const Chunk* const old = predecessor->Find(*tensor, index);
  if (old == nullptr && !is_move)
    return Invalid("a chunk of '", tensor->name(), "' was never here");
  return old;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Create(
    const v1::CreateShard& create, const Resources& resources,
    std::function<void(const absl::Status&)> on_failure, const Store* predecessor) {
  std::unique_ptr<Store> store(new Store());
  store->spec_ = create.spec();
  ZEROD_ASSIGN_OR_RETURN(store->layout_, Layout::Create(create.spec()));
  ZEROD_ASSIGN_OR_RETURN(store->owners_, ChunkOwners::Create(store->layout_, create.placement()));
  const auto [chunks, last_gpu] = CountCopies(create.placement(), create.daemon());
  const bool may_use_gpus = create.tier() == v1::TIER_GPU && resources.gpus != nullptr;
  if (last_gpu > (may_use_gpus ? resources.gpus->cards().size() : 0)) {
    return Invalid("the placement names a GPU that this job does not have here");
  }
  if (last_gpu > 0 && create.placement().replicas() > 1) return Invalid("copies are on no GPU");
  if (chunks == 0) return Invalid("the placement gives this daemon no chunk");
  const bool on_disk = create.tier() == v1::TIER_NVME;
  const uint32_t disks = on_disk && resources.disks != nullptr ? resources.disks->size() : 0;
  if (on_disk && disks == 0) return Refused("it has no --nvme-dir");

  MemoryBudget& budget = resources.budget;
  const uint64_t overhead_bytes =
      chunks * kChunkRecordBytes +
      ShardOverheadBytes(store->layout_, create.tier(), budget.limit_bytes(), disks);
  ZEROD_ASSIGN_OR_RETURN(store->overhead_, budget.Reserve(overhead_bytes, kReservePatience));
  store->chunks_ = std::make_unique<Chunk[]>(chunks);
  ZEROD_ASSIGN_OR_RETURN(std::vector<GpuTier::Batch> formed,
                         store->FormBatches(create, predecessor));
  if (on_disk) {
    ZEROD_ASSIGN_OR_RETURN(store->tier_, MakeNvmeTier(store->batch_bytes_, budget, *resources.disks,
                                                      {NvmeBuffers(budget.limit_bytes(), disks),
                                                       std::move(on_failure)}));
    return store;
  }
  ZEROD_ASSIGN_OR_RETURN(store->tier_, store->MakeMemoryTier(formed, resources, predecessor));
  if (last_gpu == 0) return store;
  const GpuTier* const old_tier = predecessor != nullptr ? predecessor->gpu_tier_ : nullptr;
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<GpuTier> tier,
                         GpuTier::Create(std::move(formed), std::move(store->tier_),
                                         *resources.gpus, std::move(on_failure), old_tier));
  if (old_tier != nullptr) {
    std::vector<size_t> retired_after(predecessor->batches());  // Unwanted ones go first.
    for (const auto& [chunk, old] : store->sources_) retired_after[old->batch()] = chunk->batch();
    ZEROD_RETURN_IF_ERROR(tier->PrepareInherit(*old_tier, retired_after));
  }
  store->gpu_tier_ = tier.get();
  store->tier_ = std::move(tier);
  return store;
}

absl::StatusOr<std::unique_ptr<Tier>> Store::MakeMemoryTier(std::span<const GpuTier::Batch> formed,
                                                            const Resources& resources,
                                                            const Store* predecessor) {
  std::vector<ArrayBytes> in_memory = batch_bytes_;
  for (size_t batch = 0; batch < batches(); ++batch) {
    if (formed[batch].gpu != 0) in_memory[batch] = {};
  }
  state_bytes_ = CpuTierBytes(in_memory);
  if (predecessor != nullptr) inherited_bytes_ = std::min(state_bytes_, predecessor->state_bytes_);
  ZEROD_ASSIGN_OR_RETURN(
      state_, resources.budget.Reserve(state_bytes_ - inherited_bytes_, kReservePatience));
  if (state_bytes_ == 0) return nullptr;
  return MakeCpuTier(in_memory, predecessor == nullptr ? &resources.pool : nullptr);
}

absl::Status Store::Inherit(Store& predecessor) {
  if (state_) MemoryBudget::Transfer(predecessor.state_, state_, inherited_bytes_);
  if (gpu_tier_ != nullptr && predecessor.gpu_tier_ != nullptr) {
    gpu_tier_->BeginInherit(*predecessor.gpu_tier_);
  }
  const ArraySet kept = ~Only(kSum);
  // Each old batch is retired as soon as the last of its wanted chunks has been copied.
  std::vector<size_t> wanted(predecessor.batches());
  for (const auto& [chunk, old] : sources_) ++wanted[old->batch()];
  for (size_t batch = 0; batch < wanted.size(); ++batch) {
    if (wanted[batch] == 0) predecessor.tier().Retire(batch);
  }
  for (size_t batch = 0; batch < batches(); ++batch) {
    ZEROD_ASSIGN_OR_RETURN(const Tier::Loan loan, tier_->Acquire({batch, kept, kept}));
    for (; !sources_.empty() && sources_.front().first->batch() == batch; sources_.pop_front()) {
      const auto [chunk, old] = sources_.front();
      {
        ZEROD_ASSIGN_OR_RETURN(const Tier::Loan from,
                               predecessor.tier().Acquire({old->batch(), kept}));
        chunk->Inherit(loan.blocks, *old, from.blocks);
      }
      if (--wanted[old->batch()] == 0) predecessor.tier().Retire(old->batch());
    }
  }
  if (gpu_tier_ != nullptr) gpu_tier_->EndInherit();
  return absl::OkStatus();
}

absl::Status Store::AssignRoles(const v1::Placement& placement, uint32_t daemon) {
  ZEROD_ASSIGN_OR_RETURN(ChunkOwners owners, ChunkOwners::Create(layout_, placement));
  const auto is_kept = [&](const Chunk& chunk) {
    return owners.RoleOf(chunk.number(), daemon) != Chunk::Role::kNone;
  };
  if (CountCopies(placement, daemon).first != chunks().size() ||
      !std::ranges::all_of(chunks(), is_kept)) {
    return Invalid("the new roles are for other chunks than this daemon has");
  }
  owners_ = std::move(owners);
  for (Chunk& chunk : chunks()) chunk.set_role(owners_.RoleOf(chunk.number(), daemon));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<GpuTier::Batch>> Store::FormBatches(const v1::CreateShard& create,
                                                               const Store* predecessor) {
  size_t next = 0;
  uint64_t frozen_bytes = 0;
  std::vector<GpuTier::Batch> formed;
  absl::flat_hash_map<uint32_t, uint32_t> chunks_on_gpu;
  for (uint32_t id = 0; id < layout_.tensors().size(); ++id) {
    const TensorLayout& tensor = layout_.tensors()[id];
    for (uint32_t index = 0; index < tensor.chunks(); ++index) {
      const Chunk::Role role = owners_.RoleOf(tensor.first_chunk() + index, create.daemon());
      if (role == Chunk::Role::kNone) continue;
      const ArrayBytes bytes = ChunkArrayBytes(tensor, tensor.ChunkElements(index));
      const auto fit = [](size_t used, size_t more) { return used + more <= kFrameBytes; };
      const uint32_t gpu = owners_.GpuOf(tensor.first_chunk() + index);
      ZEROD_ASSIGN_OR_RETURN(const Chunk* const old, FindSource(create, id, index, predecessor));
      if (old != nullptr) sources_.emplace_back(&chunks_[next], old);
      const bool is_incoming =
          gpu != 0 && create.has_donors() && predecessor != nullptr && old == nullptr;
      if (next == 0 || gpu != formed.back().gpu || is_incoming != formed.back().is_incoming ||
          !std::equal(bytes.begin(), bytes.end(), batch_bytes_.back().begin(), fit)) {
        batch_bytes_.emplace_back();
        batch_ends_.emplace_back();
        formed.push_back({.gpu = gpu, .is_incoming = is_incoming});
      }
      Chunk::Place place{.tensor = &tensor,
                         .tensor_id = id,
                         .index = index,
                         .batch = static_cast<uint32_t>(batches() - 1),
                         .index_on_gpu = chunks_on_gpu[gpu]++,
                         .offsets = batch_bytes_.back(),
                         .is_in_main_memory = gpu == 0 && create.tier() != v1::TIER_NVME};
      for (ArrayId array = 0; array < kMaxArrays; ++array) {
        place.arrays[array] = bytes[array] > 0;
        batch_bytes_.back()[array] += bytes[array];
      }
      chunks_[next].Bind(place);
      chunks_[next].set_role(role);
      batch_ends_.back() = ++next;
      formed.back().bytes = batch_bytes_.back();
      ++formed.back().chunks;
      const bool is_frozen_on_host = gpu == 0 && tensor.kind() == v1::TENSOR_KIND_FROZEN;
      (is_frozen_on_host ? frozen_bytes : weights_bytes_) += bytes[kWeights];
    }
  }
  if (std::ranges::none_of(formed, &GpuTier::Batch::gpu)) weights_bytes_ += frozen_bytes;
  return formed;
}

Chunk* Store::Find(const TensorLayout& tensor, int64_t index) const {
  const std::span<Chunk> all = chunks();
  const auto found = std::partition_point(all.begin(), all.end(), [&](const Chunk& chunk) {
    return chunk.number() < tensor.first_chunk() + index;
  });
  const bool here = found != all.end() && &found->tensor() == &tensor && found->index() == index;
  return here ? &*found : nullptr;
}

std::span<Chunk> Store::ChunksOf(size_t batch) const {
  return chunks().first(batch_ends_[batch]).subspan(batch == 0 ? 0 : batch_ends_[batch - 1]);
}

}  // namespace zerod::server
