// A shard's work on its GPUs: started on each of them, and then awaited together.
#pragma once

#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/gpu/await.h"
#include "server/tiers/gpu_queue.h"

namespace zerod::server {

class GpuWork {
 public:
  // `tier` may be null if nothing is started.
  explicit GpuWork(GpuTier* tier) : tier_(tier) {}
  // The work refers to memory that is only borrowed.
  ~GpuWork() { Await().IgnoreError(); }

  void Start(GpuTier::Share& share, absl::FunctionRef<void(GpuQueue&)> fill) {
    GpuQueue queue(share);
    fill(queue);
    std::erase_if(ends_, [&](const auto& end) { return end.first == &share && end.second.ok(); });
    ends_.emplace_back(&share, queue.Finish());
  }

  // DATA_LOSS if any of it failed.
  absl::Status Await() {
    absl::Status failure;
    for (const auto& [share, end] : std::exchange(ends_, {})) {
      if (!end.ok()) gpu::Await(*share->stream).IgnoreError();
      failure.Update(tier_->Note(*share, end.ok() ? gpu::Await(*end) : end.status()));
    }
    return failure;
  }

 private:
  GpuTier* const tier_;
  std::vector<std::pair<GpuTier::Share*, absl::StatusOr<gpu::Event>>> ends_;
};

}  // namespace zerod::server
