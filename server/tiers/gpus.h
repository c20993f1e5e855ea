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
  // Each device is an ordinal or a UUID.
  std::vector<std::string> devices;
  // There is one budget for each device, or one for all. With none, the budget is all of a GPU's
  // memory, and each job's trainers say how much of it their job may take.
  std::vector<uint64_t> budget_bytes;
  std::string nccl_library;
  gpu::Runtime* runtime = &gpu::CudaRuntime();
  absl::Duration release_timeout = gpu::kReleaseTimeout;
  // Whether to skip a GPU for which this build has no kernels, or that another process has alone.
  bool skips_unusable = false;
};

// A card is one of the daemon's GPUs, with its budget and its health.
struct Card {
  Card(gpu::Gpu& gpu, uint64_t budget_bytes, absl::Duration release_timeout = gpu::kReleaseTimeout);

  // Records the result of a call to `gpu`, and returns it. The GPU has failed for good if its
  // context is broken, which lasts as long as the process, or if it hangs, since freeing memory
  // would too.
  absl::Status Note(absl::Status result);
  template <typename T>
  absl::StatusOr<T> Note(absl::StatusOr<T> result) {
    Note(result.status()).IgnoreError();
    return result;
  }
  // Asks the GPU, unless it is known to hang. A single stuck stream shows only in Release.
  bool Hangs();
  // Frees GPU memory, as nothing else in a daemon may. If the GPU hangs, it may stay allocated.
  void Release(gpu::Memory memory);
  // Clears the memory, and waits until that is done.
  absl::Status Zero(gpu::Stream& stream, std::span<std::byte> memory);
  // Whether this GPU's kernels can use the other's memory.
  bool Reaches(const Card& other) const { return &other == this || peers.contains(&other); }

  gpu::Gpu& gpu;
  std::set<const Card*> peers;  // fixed before the daemon serves
  const uint64_t budget_bytes;
  const absl::Duration release_timeout;
  // The budget is divided between lanes' buffers and state.
  MemoryBudget buffers;
  MemoryBudget state;
  std::atomic<bool> has_failed = false;
  std::atomic<bool> hangs = false;
};

// Thread-safe.
class Gpus {
 public:
  // Makes each GPU's context, so that a daemon that starts can use them. With no devices it touches
  // no driver.
  static absl::StatusOr<std::unique_ptr<Gpus>> Open(const GpuOptions& options);

  // The cards are in the order of Endpoint.gpus.
  std::deque<Card>& cards() { return cards_; }
  std::vector<std::string> PciAddresses() const;
  // Returns the indexes of the cards that have failed.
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
