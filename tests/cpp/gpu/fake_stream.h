// The double of gpu::Stream, whose kernels are those of kernels/reference.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "common/gpu/runtime.h"
#include "tests/cpp/gpu/fake_world.h"

namespace zerod::test::fake {

class FakeStream final : public gpu::Stream {
 public:
  FakeStream(World& world, Queue& queue, void* native)
      : world_(world), queue_(queue), native_(native) {}

  absl::Status Copy(std::byte* to, const std::byte* from, size_t bytes) override;
  absl::Status Zero(std::byte* start, size_t bytes) override;
  absl::Status Launch(std::span<const kernels::cuda::AccumulateTask> tasks) override;
  absl::Status Launch(std::span<const kernels::cuda::NormTask> tasks) override;
  absl::Status Launch(std::span<const kernels::cuda::CopyTask> tasks) override;
  absl::Status Launch(std::span<const kernels::cuda::HashTask> tasks) override;
  absl::Status Launch(const kernels::Rule& rule, DType model_dtype,
                      std::span<const kernels::cuda::UpdateTask> tasks) override;
  absl::Status Launch(const kernels::LambRule& rule,
                      std::span<const kernels::cuda::ProbeTask> tasks) override;
  absl::StatusOr<gpu::Event> Record() override;
  void* native() override { return native_; }

  Queue& queue() const { return queue_; }

 private:
  // `resolve(footprint, task)` checks a task and gives it real addresses, for `run(task)`.
  template <typename Task, typename ResolveTask, typename RunTask>
  absl::Status LaunchEach(const char* name, int64_t FakeCounters::*launches,
                          std::span<const Task> tasks, ResolveTask resolve, RunTask run);

  World& world_;
  Queue& queue_;
  void* const native_;
};

}  // namespace zerod::test::fake
