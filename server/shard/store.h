// A shard's chunks, in batches, on their tier.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/checkpoint/stragglers.h"
#include "common/layout.h"
#include "kernels/cpu/thread_pool.h"
#include "server/shard/chunk.h"
#include "server/tiers/disks.h"
#include "server/tiers/gpu_tier.h"
#include "server/tiers/memory_budget.h"
#include "server/tiers/tier.h"
#include "zerod/credentials.h"
#include "zerod/v1/coordinator.pb.h"

namespace zerod::server {

class SaveRoom;

// What a daemon lends to its shards. It outlives them.
struct Resources {
  MemoryBudget& budget;
  kernels::ThreadPool& pool;
  const Disks* disks = nullptr;
  std::vector<std::string> checkpoint_roots = {};
  Gpus* gpus = nullptr;
  Credentials credentials = {};  // for other daemons
  SaveRoom* save_room = nullptr;
  std::shared_ptr<checkpoint::Stragglers> stragglers = std::make_shared<checkpoint::Stragglers>();
};

// Its shape never changes; only the roles of its copies do.
class Store {
 public:
  // `on_failure` is told if the tier loses the state. With a `predecessor` it reserves only the
  // memory that it needs beyond that one's, and is of no use before Inherit.
  static absl::StatusOr<std::unique_ptr<Store>> Create(
      const v1::CreateShard& create, const Resources& resources,
      std::function<void(const absl::Status&)> on_failure, const Store* predecessor = nullptr);

  // Takes over the state and the memory, bit by bit. Nothing else may use either store.
  absl::Status Inherit(Store& predecessor);

  // The placement must give this daemon the same chunks. Only the job's thread may use `owners`.
  absl::Status AssignRoles(const v1::Placement& placement, uint32_t daemon);
  const ChunkOwners& owners() const { return owners_; }

  const v1::JobSpec& spec() const { return spec_; }
  const Layout& layout() const { return layout_; }
  Tier& tier() const { return *tier_; }
  // The same, if any chunk is on a GPU; else null.
  GpuTier* gpu_tier() const { return gpu_tier_; }
  // Null if the batch is on no GPU.
  GpuTier::Share* GpuShareOf(size_t batch) const {
    return gpu_tier_ != nullptr ? gpu_tier_->ShareOf(batch) : nullptr;
  }

  // In the order of their job-wide numbers.
  std::span<Chunk> chunks() const { return {chunks_.get(), batch_ends_.back()}; }
  // Null if another daemon has it.
  Chunk* Find(const TensorLayout& tensor, int64_t index) const;

  size_t batches() const { return batch_ends_.size(); }
  std::span<Chunk> ChunksOf(size_t batch) const;
  size_t BlockBytes(size_t batch, int plane) const { return batch_bytes_[batch][plane]; }
  // Without those of frozen tensors that stay in main memory beside state on GPUs. Trainers fetch
  // those only once.
  uint64_t weights_bytes() const { return weights_bytes_; }

 private:
  // Null for a chunk of a new tensor, or one that another daemon had.
  absl::StatusOr<const Chunk*> SourceOf(uint32_t tensor_id, uint32_t index,
                                        const Store& predecessor) const;
  Store() = default;
  std::vector<GpuTier::Batch> Cut(uint32_t daemon, size_t chunks, const Store* predecessor);
  // The tier of the batches that are on no GPU; null if there are none.
  absl::StatusOr<std::unique_ptr<Tier>> MakeMemoryTier(std::span<const GpuTier::Batch> cut,
                                                       const Resources& resources,
                                                       const Store* predecessor);

  MemoryBudget::Reservation overhead_;
  MemoryBudget::Reservation state_;  // in main memory
  uint64_t state_bytes_ = 0;
  uint64_t weights_bytes_ = 0;
  uint64_t inherited_bytes_ = 0;
  std::vector<int32_t> sources_;
  bool moves_ = false;
  v1::JobSpec spec_;
  Layout layout_;
  ChunkOwners owners_;
  std::unique_ptr<Chunk[]> chunks_;
  std::vector<size_t> batch_ends_;
  std::vector<PlaneBytes> batch_bytes_;
  std::unique_ptr<Tier> tier_;
  GpuTier* gpu_tier_ = nullptr;
};

}  // namespace zerod::server
