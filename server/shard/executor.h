// Runs the work on a shard's chunks where each chunk is: on the host's threads, or on a GPU.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/shard/frame.h"
#include "server/shard/speculation.h"
#include "server/shard/versions.h"

namespace zerod::server {

// Every call starts the GPUs first, works on the host while they run, and waits for each GPU once.
// Before any value changes, it lets the shard's Versions keep the old one. An error of a tier
// loses the state. The executor is thread-safe, but relies on the Gate to keep calls from
// conflicting.
class Executor {
 public:
  // Does the work for one chunk through `on`. `blocks` holds its batch, in the memory of `on`.
  using Visit = absl::FunctionRef<void(Chunk& chunk, Arithmetic& on, const Blocks& blocks)>;
  using OnBatchDone = absl::FunctionRef<void(size_t batch)>;

  Executor(const Store& store, Versions& versions, Speculation& speculation,
           kernels::ThreadPool& pool)
      : store_(store),
        gpu_tier_(store.gpu_tier()),
        versions_(versions),
        speculation_(speculation),
        pool_(pool) {}

  // A pass lists batches in ascending order, and visits every chunk of each.
  // Runs a pass that changes nothing but sums. SumOfSquares and ProbedSquares then have its
  // results, and those of all earlier pushes.
  absl::Status Inspect(const std::vector<Access>& pass, Visit visit) {
    return Run(pass, visit, nullptr);
  }
  // Runs a pass that changes the state. It calls `on_done`, from any thread, as each batch is done.
  absl::Status Change(const std::vector<Access>& pass, Visit visit, OnBatchDone on_done) {
    return Run(pass, visit, &on_done);
  }
  // Carries out a frame, and brings its values to or from the memory that each chunk is in.
  absl::Status Serve(const Frame& frame);

  // These return the result that was computed into a chunk's `squares`, wherever that was done.
  float SumOfSquares(const Chunk& chunk, const Arithmetic::Squares& squares) const;
  kernels::ProbedSquares ProbedSquares(const Chunk& chunk,
                                       const Arithmetic::Squares& squares) const;

 private:
  class GpuWork;
  using Pieces = std::span<const ResolvedPiece>;

  // Returns null for a batch that is on no GPU.
  GpuTier::Arena* ArenaOf(size_t batch) const {
    return gpu_tier_ != nullptr ? gpu_tier_->ArenaOf(batch) : nullptr;
  }
  absl::Status Run(const std::vector<Access>& pass, Visit visit, const OnBatchDone* on_done);
  absl::Status WithBlocksOnHost(const Access& access, absl::FunctionRef<void(const Blocks&)> use);
  // In both, the pieces lie side by side in the buffer. `values` are those of the first piece.
  void StartOnGpu(const Frame& frame, Pieces pieces, GpuTier::Arena& arena, GpuWork& work);
  absl::Status ServeOnHost(const Frame& frame, Pieces pieces, std::byte* values);

  const Store& store_;
  GpuTier* const gpu_tier_;
  Versions& versions_;
  Speculation& speculation_;
  kernels::ThreadPool& pool_;
};

}  // namespace zerod::server
