// The chunks that one daemon holds for one job.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/layout.h"
#include "kernels/cpu/thread_pool.h"
#include "server/shard/chunk.h"
#include "server/shard/gate.h"
#include "server/shard/undo_log.h"
#include "server/tiers/cpu_tier.h"

namespace zerod::server {

// Lanes call Serve from their own threads. One thread, the job's, carries out the coordinator's
// commands.
class Shard {
 public:
  // A piece of a request that has been checked.
  struct Part {
    size_t chunk = 0;
    Region region;
    DType dtype = DType::kFloat32;
    size_t offset_bytes = 0;
  };

  static absl::StatusOr<std::shared_ptr<Shard>> Create(const v1::Stamp& stamp,
                                                       const v1::CreateShard& create,
                                                       MemoryBudget& budget,
                                                       kernels::ThreadPool& pool);

  // `slot` holds the request's `payload_bytes`, and receives the reply's, whose size is returned.
  // A refused request changes nothing. `scratch` saves allocations between calls.
  absl::StatusOr<size_t> Serve(const v1::Request& request, std::span<std::byte> slot,
                               size_t payload_bytes, std::vector<Part>& scratch);

  // After an error the gate is shut.
  absl::Status SetRoster(const v1::Stamp& stamp, const v1::Roster& roster);
  v1::Measurement Measure(uint64_t attempt);
  // In forward order; fetches follow close behind. An error means that nothing was done.
  absl::Status Update(const v1::Stamp& stamp, const v1::Update& update);

  Gate& gate() { return *gate_; }

 private:
  Shard(Layout layout, MemoryBudget& budget, kernels::ThreadPool& pool)
      : layout_(std::move(layout)), pool_(pool), undo_(budget) {}

  // Returns the size of the payload that the pieces take.
  absl::StatusOr<size_t> Resolve(const v1::Request& request, ArrayId array,
                                 std::vector<Part>& parts) const;
  template <typename Visit>
  void ForEachChunkOf(size_t task, const Visit& visit);

  const Layout layout_;
  kernels::ThreadPool& pool_;
  std::vector<int64_t> numbers_;  // each chunk's job-wide number, ascending
  CpuTier tier_;
  std::unique_ptr<Chunk[]> chunks_;
  std::vector<size_t> task_ends_;  // small chunks are worked on in batches
  std::vector<int64_t> update_counts_;
  std::unique_ptr<Gate> gate_;
  std::atomic<bool> has_weights_ = false;  // until then, there is nothing to undo
  UndoLog undo_;
};

}  // namespace zerod::server
