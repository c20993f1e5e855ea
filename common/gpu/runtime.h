// The seam to the CUDA runtime and the kernels. It adds no behaviour: each method is one or two
// calls of CUDA's. Everything is thread-safe, and leaves the thread's current device as it was.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/cuda/tasks.h"
#include "kernels/rules.h"

namespace zerod::gpu {

class Nccl;

// Returns whether the work that a stream had queued before the event has ended. It never blocks.
using Event = std::function<absl::StatusOr<bool>()>;

// Its deleter frees, closes or unpins the memory. No queued work may refer to it by then.
using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// A queue of work on one GPU. Calls return before their work begins, and nothing orders the work of
// two streams. Tasks are copied, and there may be any number of them.
class Stream {
 public:
  virtual ~Stream() = default;

  // Copies between this GPU and the host, or any GPU of the process.
  virtual absl::Status Copy(std::byte* to, const std::byte* from, size_t bytes) = 0;
  virtual absl::Status Zero(std::byte* start, size_t bytes) = 0;

  virtual absl::Status Launch(std::span<const kernels::cuda::AccumulateTask> tasks) = 0;
  virtual absl::Status Launch(std::span<const kernels::cuda::NormTask> tasks) = 0;
  virtual absl::Status Launch(std::span<const kernels::cuda::CopyTask> tasks) = 0;
  virtual absl::Status Launch(std::span<const kernels::cuda::HashTask> tasks) = 0;
  virtual absl::Status Launch(const kernels::Rule& rule, DType model_dtype,
                              std::span<const kernels::cuda::UpdateTask> tasks) = 0;
  virtual absl::Status Launch(const kernels::LambRule& rule,
                              std::span<const kernels::cuda::ProbeTask> tasks) = 0;

  virtual absl::StatusOr<Event> Record() = 0;

  // Returns the cudaStream_t.
  virtual void* native() = 0;
};

// One GPU, as one process sees it.
class Gpu {
 public:
  struct Identity {
    int ordinal = 0;
    std::string uuid;  // as nvidia-smi prints it: "GPU-" and 8-4-4-4-12 hex digits
    std::string model;
    uint64_t total_bytes = 0;
    std::string pci_address = {};  // as sysfs has it, such as "0000:3b:00.0"
  };

  explicit Gpu(Identity identity) : identity_(std::move(identity)) {}
  virtual ~Gpu() = default;

  const Identity& identity() const { return identity_; }
  // Returns a name like "GPU 0 (NVIDIA H100)".
  std::string Name() const {
    return "GPU " + std::to_string(identity_.ordinal) + " (" + identity_.model + ")";
  }

  // The memory is aligned to 256 bytes, and not zeroed. RESOURCE_EXHAUSTED names the GPU, and says
  // how much was asked for and how much is free; the GPU stays usable.
  virtual absl::StatusOr<Memory> Allocate(size_t bytes) = 0;
  // Pins host memory for all GPUs of the process. Copies also work without that, but slowly.
  virtual absl::StatusOr<Memory> Pin(std::span<std::byte> memory) = 0;

  // These two are CUDA IPC. `start` comes from Allocate, and must not be freed while it is
  // imported. Only another process can import it, and only on the same GPU.
  virtual absl::StatusOr<std::string> Export(std::byte* start) = 0;
  virtual absl::StatusOr<Memory> Import(const std::string& handle) = 0;

  // Lets this GPU's kernels use the memory of `peer`, and copies between the two bypass the host.
  // It may be repeated. After an error nothing has changed.
  virtual absl::Status EnablePeerAccess(const Gpu& peer) = 0;
  virtual absl::Status DisablePeerAccess(const Gpu& peer) = 0;

  // The new stream does not wait for the default stream, and has priority over others where it can.
  // Fails with FAILED_PRECONDITION if the kernels cannot run on this GPU.
  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream() = 0;
  // Wraps someone else's cudaStream_t on this GPU. Null is the default stream.
  virtual std::unique_ptr<Stream> Borrow(void* native) = 0;

  // See common/gpu/nccl_lock.h.
  struct NcclLockState {
    absl::Mutex mutex;
    bool taken ABSL_GUARDED_BY(mutex) = false;
  } nccl_lock;

 private:
  const Identity identity_;
};

// The objects that a runtime returns live as long as the runtime does.
class Runtime {
 public:
  virtual ~Runtime() = default;

  // Returns at least one GPU, by ordinal, and makes no context. FAILED_PRECONDITION says what is
  // lacking: a build with CUDA, a driver, a driver that is new enough, or a GPU.
  virtual absl::StatusOr<std::vector<Gpu*>> Gpus() = 0;

  // Loads NCCL from `path`. If that is empty, it tries the copy that is loaded already, that of the
  // PyTorch beside this program, and the system's. Later calls return the first success.
  virtual absl::StatusOr<Nccl*> LoadNccl(const std::string& path) = 0;
};

// Returns the process's runtime, which is never destroyed, and loads the driver only at first use.
Runtime& CudaRuntime();

}  // namespace zerod::gpu
