// The GPUs that a daemon was given with --gpu.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/gpu/release.h"
#include "common/gpu/runtime.h"
#include "server/tiers/memory_budget.h"

namespace zerod::server {

struct GpuOptions {
  // Ordinals, or UUIDs.
  std::vector<std::string> devices;
  // One for each, or one for all; with none, all of each one's memory, of which each job's
  // trainers say how much it may take.
  std::vector<uint64_t> budget_bytes;
  std::string nccl_library;
  gpu::Runtime* runtime = &gpu::CudaRuntime();
  absl::Duration release_timeout = gpu::kReleaseTimeout;
  // It does without a GPU for which this build has no kernels, or that another process has alone.
  bool skips_unusable = false;
};

struct Card {
  Card(gpu::Gpu& gpu, uint64_t budget_bytes, absl::Duration release_timeout = gpu::kReleaseTimeout);

  // Returns the result of a call to `gpu`. It has failed for good if its context is broken, which
  // lasts as long as the process, or if it hangs, since freeing memory there would hang too.
  absl::Status Note(absl::Status result);
  template <typename T>
  absl::StatusOr<T> Note(absl::StatusOr<T> result) {
    Note(result.status()).IgnoreError();
    return result;
  }
  // Unless that is known, it asks the GPU. A single stream that is stuck shows only in Release.
  bool Hangs();
  // All of a daemon's GPU memory goes this way. If `hangs` afterwards, it may still be there.
  void Release(gpu::Memory memory);
  // Returns when it is done.
  absl::Status Zero(gpu::Stream& stream, std::span<std::byte> memory);
  // Whether this GPU's kernels can use the other's memory.
  bool Reaches(const Card& other) const { return &other == this || peers.contains(&other); }

  gpu::Gpu& gpu;
  std::set<const Card*> peers;  // fixed before the daemon serves
  const uint64_t budget_bytes;
  const absl::Duration release_timeout;
  // The two shares of the budget.
  MemoryBudget buffers;
  MemoryBudget state;
  std::atomic<bool> has_failed = false;
  std::atomic<bool> hangs = false;
};

// Thread-safe.
class Gpus {
 public:
  // Makes each one's context, so that a daemon that starts can use them. With no devices it
  // touches no driver.
  static absl::StatusOr<std::unique_ptr<Gpus>> Open(const GpuOptions& options);

  // In the order of Endpoint.gpus.
  std::deque<Card>& cards() { return cards_; }
  std::vector<std::string> PciAddresses() const;
  // Their indexes.
  std::vector<uint32_t> Failed() const;
  size_t CountHung() const;
  absl::StatusOr<gpu::Nccl*> LoadNccl() const {
    return options_.runtime->LoadNccl(options_.nccl_library);
  }

 private:
  explicit Gpus(GpuOptions options) : options_(std::move(options)) {}

  const GpuOptions options_;
  std::deque<Card> cards_;
};

}  // namespace zerod::server
