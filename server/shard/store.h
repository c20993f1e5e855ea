// A shard's chunks, in batches, on their tier.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/checkpoint/hung_threads.h"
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
class StateDirectory;

// The resources that a daemon's shards use. They outlive the shards.
struct Resources {
  MemoryBudget& budget;
  kernels::ThreadPool& pool;
  const Disks* disks = nullptr;
  std::vector<std::string> checkpoint_roots = {};
  Gpus* gpus = nullptr;
  Credentials credentials = {};  // for other daemons
  const StateDirectory* state = nullptr;
  SaveRoom* save_room = nullptr;
  std::shared_ptr<checkpoint::HungThreads> hung_threads =
      std::make_shared<checkpoint::HungThreads>();
  // Counts the bytes of weights that a Speculation has published.
  std::shared_ptr<std::atomic<uint64_t>> speculated_bytes =
      std::make_shared<std::atomic<uint64_t>>();
};

// A store's chunks and batches never change. Only the roles of its copies do.
class Store {
 public:
  // `on_failure` is called if the tier loses the state. With a `predecessor`, the store reserves
  // only the memory that it needs beyond that one's, and may not be used before Inherit.
  static absl::StatusOr<std::unique_ptr<Store>> Create(
      const v1::CreateShard& create, const Resources& resources,
      std::function<void(const absl::Status&)> on_failure, const Store* predecessor = nullptr);

  // Takes over the state and the memory, batch by batch. Nothing else may use either store.
  absl::Status Inherit(Store& predecessor);

  // The placement must give this daemon the same chunks. Only the job's thread may use `owners`.
  absl::Status AssignRoles(const v1::Placement& placement, uint32_t daemon);
  const ChunkOwners& owners() const { return owners_; }

  const v1::JobSpec& spec() const { return spec_; }
  const Layout& layout() const { return layout_; }
  Tier& tier() const { return *tier_; }
  // This is the same tier if any chunk is on a GPU, and otherwise null.
  GpuTier* gpu_tier() const { return gpu_tier_; }
  Card* WorkingCard() const { return gpu_tier_ != nullptr ? gpu_tier_->WorkingCard() : nullptr; }

  // The chunks are in the order of their job-wide numbers.
  std::span<Chunk> chunks() const { return {chunks_.get(), batch_ends_.back()}; }
  // Returns null if another daemon has the chunk.
  Chunk* Find(const TensorLayout& tensor, int64_t index) const;

  size_t batches() const { return batch_ends_.size(); }
  std::span<Chunk> ChunksOf(size_t batch) const;
  size_t BlockBytes(size_t batch, ArrayId array) const { return batch_bytes_[batch][array]; }
  // The size of the weights that trainers fetch in each step. It leaves out frozen tensors in main
  // memory if other state is on GPUs, since trainers fetch those only once.
  uint64_t weights_bytes() const { return weights_bytes_; }

 private:
  Store() = default;
  absl::StatusOr<std::vector<GpuTier::Batch>> FormBatches(const v1::CreateShard& create,
                                                          const Store* predecessor);
  // Returns the tier of the batches that are on no GPU, or null if there are none.
  absl::StatusOr<std::unique_ptr<Tier>> MakeMemoryTier(std::span<const GpuTier::Batch> formed,
                                                       const Resources& resources,
                                                       const Store* predecessor);

  MemoryBudget::Reservation overhead_;
  MemoryBudget::Reservation state_;  // in main memory
  uint64_t state_bytes_ = 0;
  uint64_t weights_bytes_ = 0;
  uint64_t inherited_bytes_ = 0;
  // Until Inherit: the chunks that continue one of the predecessor's, in order, each with that one.
  std::deque<std::pair<Chunk*, const Chunk*>> sources_;
  v1::JobSpec spec_;
  Layout layout_;
  ChunkOwners owners_;
  std::unique_ptr<Chunk[]> chunks_;
  std::vector<size_t> batch_ends_;
  std::vector<ArrayBytes> batch_bytes_;
  std::unique_ptr<Tier> tier_;
  GpuTier* gpu_tier_ = nullptr;
};

}  // namespace zerod::server
