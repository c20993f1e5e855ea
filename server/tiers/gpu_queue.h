// Collects the work on many chunks of one GPU into few launches.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/tiers/arithmetic.h"
#include "server/tiers/gpu_tier.h"

namespace zerod::server {

// An arena has one queue at a time, and other threads wait for it. Work therefore reaches the GPU
// in the order in which the chunks saw it, so the first push of an attempt does run first. Nothing
// here waits for the GPU.
//
// Between two calls of Flush, work runs in any order, except that Zero comes first.
class GpuQueue final : public Arithmetic {
 public:
  explicit GpuQueue(GpuTier::Arena& arena) : arena_(arena), lock_(&arena.queueing) {}

  void Zero(void* start, size_t bytes) override;
  void Copy(std::byte* to, const std::byte* from, size_t bytes) override;
  void Accumulate(kernels::SumMode mode, DType dtype, const void* gradient, float factor,
                  float* sum, size_t count, Squares* squares) override;
  void SumOfSquares(const float* values, size_t count, Squares& squares) override;
  void Update(const Hyperparameters& hyperparameters, const kernels::UpdateArgs& args) override;
  void Probe(const Hyperparameters& hyperparameters, const kernels::UpdateArgs& args,
             Squares& squares) override;

  void Flush();
  // Queues, after all earlier work, a copy of which one end is not on this GPU.
  void Transfer(std::byte* to, const std::byte* from, size_t bytes);
  // Queues, after all earlier work, the copy that fills the arena's `host_tiles`.
  void DownloadTiles();
  // Returns an event for the end of all the work, or the first error in queueing it.
  absl::StatusOr<gpu::Event> Finish();

 private:
  // The updates and probes that have the same coefficients, so that one launch can take them.
  struct UpdateGroup {
    const Hyperparameters* hyperparameters;
    float sum_factor;
    int64_t update_count;
    DType model_dtype;
    std::vector<kernels::cuda::UpdateTask> tasks;
    std::vector<kernels::cuda::ProbeTask> probes;
  };

  UpdateGroup& FindGroup(const Hyperparameters& hyperparameters, const kernels::UpdateArgs& args);
  template <typename Task>
  void Add(std::vector<Task>& tasks, const Task& task);
  template <typename Task>
  void Launch(std::vector<Task>& tasks);

  GpuTier::Arena& arena_;
  const absl::MutexLock lock_;
  absl::Status failure_;
  size_t waiting_tasks_ = 0;
  std::vector<kernels::cuda::CopyTask> copies_;
  std::vector<kernels::cuda::AccumulateTask> sums_;
  std::vector<kernels::cuda::NormTask> norms_;
  std::vector<UpdateGroup> updates_;
};

}  // namespace zerod::server
