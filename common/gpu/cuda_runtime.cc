// The seam of runtime.h on a static copy of the CUDA runtime, which loads the driver at first use.
//
// A process may hold other copies, such as PyTorch's and NCCL's. All share each GPU's primary
// context, and with it memory and streams; and all take the current device from the driver.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "common/gpu/nccl_library.h"
#include "common/gpu/runtime.h"
#include "common/status.h"
#include "kernels/cuda/launch.h"

namespace zerod::gpu {
namespace {

namespace cuda = kernels::cuda;

std::string Describe(cudaError_t error) {
  return absl::StrCat(cudaGetErrorString(error), " (", cudaGetErrorName(error), ")");
}

std::string CudaVersion(int code) { return absl::StrCat(code / 1000, ".", code % 1000 / 10); }

std::string Mebibytes(size_t bytes) {
  return absl::StrFormat("%.1f MiB", static_cast<double>(bytes) / (1 << 20));
}

// This also clears the thread's last error. An error that has broken the context stays.
absl::Status Check(const Gpu& gpu, const char* doing, cudaError_t error) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();
  const std::string message = absl::StrCat(gpu.Name(), " cannot ", doing, ": ", Describe(error));
  switch (error) {
    case cudaErrorMemoryAllocation:
      return absl::ResourceExhaustedError(message);
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      return Refused(message,
                     "; build zerod with this GPU's architecture in CMAKE_CUDA_ARCHITECTURES");
    case cudaErrorDevicesUnavailable:
      return Refused(message, "; in exclusive compute mode, only one process can use a GPU");
    default:
      return absl::InternalError(message);
  }
}

// The runtime has no way to say or restore that a thread has no context: going back to "device 0"
// would create one there, which costs hundreds of MiB of that GPU.
struct Driver {
  decltype(&cuCtxGetCurrent) get_context = nullptr;
  decltype(&cuCtxSetCurrent) set_context = nullptr;
};

// Both functions are set if there is any Gpu.
const Driver& TheDriver() {
  static const Driver driver = [] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) return Driver{};
    return Driver{reinterpret_cast<decltype(&cuCtxGetCurrent)>(dlsym(library, "cuCtxGetCurrent")),
                  reinterpret_cast<decltype(&cuCtxSetCurrent)>(dlsym(library, "cuCtxSetCurrent"))};
  }();
  return driver;
}

// This is an OnGpu. The first call for a GPU creates its context. At exit it fails, harmlessly.
absl::Status WithContext(const Gpu& gpu, absl::FunctionRef<absl::Status()> call) {
  CUcontext previous = nullptr;
  if (const CUresult result = TheDriver().get_context(&previous); result != CUDA_SUCCESS) {
    return Unavailable(gpu.Name(), " cannot be used in a process that is exiting or was forked",
                       " (CUDA driver error ", static_cast<int>(result), ")");
  }
  absl::Status status =
      Check(gpu, "give this process a CUDA context", cudaSetDevice(gpu.identity().ordinal));
  if (status.ok()) {
    // In the default mode, even a query of an event would spoil a CUDA graph that another thread
    // is capturing. Our work is never part of one.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    const bool is_relaxed = cudaThreadExchangeStreamCaptureMode(&mode) == cudaSuccess;
    status = call();
    if (is_relaxed) cudaThreadExchangeStreamCaptureMode(&mode);
  }
  TheDriver().set_context(previous);
  return status;
}

absl::Status Call(const Gpu& gpu, const char* doing, absl::FunctionRef<cudaError_t()> call) {
  return WithContext(gpu, [&] { return Check(gpu, doing, call()); });
}

// Returns a deleter. It ignores errors, since a broken context fails the next call too.
template <typename Handle>
auto Releaser(const Gpu& gpu, cudaError_t (*release)(Handle)) {
  return [&gpu, release](Handle handle) {
    Call(gpu, "release", [&] { return release(handle); }).IgnoreError();
  };
}

class CudaStream final : public Stream {
 public:
  using Handle = std::unique_ptr<CUstream_st, std::function<void(cudaStream_t)>>;

  CudaStream(const Gpu& gpu, Handle stream) : gpu_(gpu), stream_(std::move(stream)) {}

  absl::Status Copy(std::byte* to, const std::byte* from, size_t bytes) override {
    if (bytes == 0) return absl::OkStatus();
    return Call(gpu_, "copy",
                [&] { return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()); });
  }

  absl::Status Zero(std::byte* start, size_t bytes) override {
    if (bytes == 0) return absl::OkStatus();
    return Call(gpu_, "zero memory",
                [&] { return cudaMemsetAsync(start, 0, bytes, stream_.get()); });
  }

  absl::Status Launch(std::span<const cuda::AccumulateTask> tasks) override { return Run(tasks); }
  absl::Status Launch(std::span<const cuda::NormTask> tasks) override { return Run(tasks); }
  absl::Status Launch(std::span<const cuda::CopyTask> tasks) override { return Run(tasks); }
  absl::Status Launch(std::span<const cuda::HashTask> tasks) override { return Run(tasks); }
  absl::Status Launch(const kernels::Rule& rule, DType model_dtype,
                      std::span<const cuda::UpdateTask> tasks) override {
    return Run(rule, model_dtype, tasks);
  }
  absl::Status Launch(const kernels::LambRule& rule,
                      std::span<const cuda::ProbeTask> tasks) override {
    return Run(rule, tasks);
  }

  absl::StatusOr<Event> Record() override {
    std::shared_ptr<CUevent_st> event;
    ZEROD_RETURN_IF_ERROR(Call(gpu_, "record an event", [&] {
      cudaEvent_t created = nullptr;
      const cudaError_t error = cudaEventCreateWithFlags(&created, cudaEventDisableTiming);
      if (error != cudaSuccess) return error;
      event.reset(created, Releaser(gpu_, cudaEventDestroy));
      return cudaEventRecord(created, stream_.get());
    }));
    return Event([gpu = &gpu_, event = std::move(event)]() -> absl::StatusOr<bool> {
      cudaError_t state = cudaSuccess;
      ZEROD_RETURN_IF_ERROR(Call(*gpu, "finish its work", [&] {
        state = cudaEventQuery(event.get());
        return state == cudaErrorNotReady ? cudaSuccess : state;
      }));
      return state == cudaSuccess;
    });
  }

  void* native() override { return stream_.get(); }

 private:
  template <typename... Arguments>
  absl::Status Run(const Arguments&... arguments) {
    return Call(gpu_, "launch a kernel", [&] { return cuda::Launch(stream_.get(), arguments...); });
  }

  const Gpu& gpu_;
  const Handle stream_;
};

class CudaGpu final : public Gpu {
 public:
  using Gpu::Gpu;

  absl::StatusOr<Memory> Allocate(size_t bytes) override {
    void* start = nullptr;
    std::string room;
    const absl::Status status = Call(*this, "allocate memory", [&] {
      const cudaError_t error = cudaMalloc(&start, std::max<size_t>(bytes, 1));
      size_t free_bytes = 0;
      size_t total_bytes = 0;
      if (error == cudaErrorMemoryAllocation &&
          cudaMemGetInfo(&free_bytes, &total_bytes) == cudaSuccess) {
        room = absl::StrCat(Mebibytes(free_bytes), " of ", Mebibytes(total_bytes), " are free");
      }
      return error;
    });
    if (absl::IsResourceExhausted(status)) {
      return Fail(status.code(), Name(), " is out of memory: asked for ", Mebibytes(bytes),
                  ", but ", room.empty() ? "too little is free even for a CUDA context" : room);
    }
    ZEROD_RETURN_IF_ERROR(status);
    return Memory(static_cast<std::byte*>(start), Releaser(*this, cudaFree));
  }

  absl::StatusOr<Memory> Pin(std::span<std::byte> memory) override {
    if (memory.empty()) return Memory();
    ZEROD_RETURN_IF_ERROR(Call(*this, "pin host memory", [&] {
      return cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterPortable);
    }));
    return Memory(memory.data(), Releaser(*this, cudaHostUnregister));
  }

  absl::StatusOr<std::string> Export(std::byte* start) override {
    cudaIpcMemHandle_t handle{};
    ZEROD_RETURN_IF_ERROR(
        Call(*this, "export memory", [&] { return cudaIpcGetMemHandle(&handle, start); }));
    return std::string(handle.reserved, sizeof(handle.reserved));
  }

  absl::StatusOr<Memory> Import(const std::string& handle) override {
    cudaIpcMemHandle_t parsed{};
    if (handle.size() != sizeof(parsed.reserved)) {
      return Invalid("a CUDA IPC handle has ", sizeof(parsed.reserved), " bytes, not ",
                     handle.size());
    }
    std::copy(handle.begin(), handle.end(), parsed.reserved);
    void* start = nullptr;
    ZEROD_RETURN_IF_ERROR(Call(*this, "import another process's memory", [&] {
      return cudaIpcOpenMemHandle(&start, parsed, cudaIpcMemLazyEnablePeerAccess);
    }));
    return Memory(static_cast<std::byte*>(start), Releaser(*this, cudaIpcCloseMemHandle));
  }

  absl::Status EnablePeerAccess(const Gpu& peer) override {
    return Call(*this, "reach another GPU's memory", [&] {
      const cudaError_t error = cudaDeviceEnablePeerAccess(peer.identity().ordinal, 0);
      if (error != cudaErrorPeerAccessAlreadyEnabled) return error;
      cudaGetLastError();
      return cudaSuccess;
    });
  }

  absl::Status DisablePeerAccess(const Gpu& peer) override {
    return Call(*this, "give up another GPU's memory",
                [&] { return cudaDeviceDisablePeerAccess(peer.identity().ordinal); });
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override {
    ZEROD_RETURN_IF_ERROR(LoadKernels());
    cudaStream_t stream = nullptr;
    ZEROD_RETURN_IF_ERROR(Call(*this, "create a stream", [&] {
      int least = 0;
      int greatest = 0;
      const cudaError_t error = cudaDeviceGetStreamPriorityRange(&least, &greatest);
      if (error != cudaSuccess) return error;
      return cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest);
    }));
    return std::make_unique<CudaStream>(
        *this, CudaStream::Handle(stream, Releaser(*this, cudaStreamDestroy)));
  }

  std::unique_ptr<Stream> Borrow(void* native) override {
    LoadKernels().IgnoreError();  // A launch would meet the same error.
    return std::make_unique<CudaStream>(
        *this, CudaStream::Handle(static_cast<cudaStream_t>(native), [](cudaStream_t) {}));
  }

 private:
  // Two threads may both load the kernels, which does no harm.
  absl::Status LoadKernels() {
    if (kernels_loaded_) return absl::OkStatus();
    ZEROD_RETURN_IF_ERROR(Call(*this, "load zerod's kernels", [] { return cuda::LoadKernels(); }));
    kernels_loaded_ = true;
    return absl::OkStatus();
  }

  std::atomic<bool> kernels_loaded_ = false;
};

absl::Status WhyNoGpu(cudaError_t error) {
  cudaGetLastError();
  if (error == cudaErrorStubLibrary) {
    return Refused(
        "no NVIDIA driver: the libcuda.so.1 that was found is the CUDA toolkit's stub; take its "
        "directory out of LD_LIBRARY_PATH");
  }
  if (error == cudaErrorInsufficientDriver) {
    int version = 0;
    if (cudaDriverGetVersion(&version) != cudaSuccess || version == 0) {
      return Refused(
          "no NVIDIA driver: libcuda.so.1 cannot be loaded; install one, or give this container a "
          "GPU");
    }
    return Refused("the NVIDIA driver is too old: it supports CUDA ", CudaVersion(version),
                   ", and this zerod was built with CUDA ", CudaVersion(CUDART_VERSION));
  }
  if (error == cudaErrorNoDevice) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    return Refused("the NVIDIA driver shows no GPU to this process",
                   visible ? absl::StrCat("; CUDA_VISIBLE_DEVICES is \"", visible, "\"") : "");
  }
  return Refused("the NVIDIA driver cannot be used: ", Describe(error));
}

std::string FormatUuid(const cudaUUID_t& uuid) {
  const auto hex = [&](size_t at, size_t bytes) {
    return absl::BytesToHexString({uuid.bytes + at, bytes});
  };
  return absl::StrCat("GPU-", hex(0, 4), "-", hex(4, 2), "-", hex(6, 2), "-", hex(8, 2), "-",
                      hex(10, 6));
}

absl::StatusOr<std::vector<Gpu::Identity>> Identify() {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return WhyNoGpu(error);
  }
  if (count == 0) return WhyNoGpu(cudaErrorNoDevice);
  if (TheDriver().get_context == nullptr || TheDriver().set_context == nullptr) {
    return WhyNoGpu(cudaErrorSharedObjectSymbolNotFound);
  }
  std::vector<Gpu::Identity> identities;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp device{};
    if (const cudaError_t error = cudaGetDeviceProperties(&device, ordinal); error != cudaSuccess) {
      return WhyNoGpu(error);
    }
    identities.push_back({.ordinal = ordinal,
                          .uuid = FormatUuid(device.uuid),
                          .model = device.name,
                          .total_bytes = device.totalGlobalMem,
                          .pci_address = absl::StrFormat("%04x:%02x:%02x.0", device.pciDomainID,
                                                         device.pciBusID, device.pciDeviceID)});
  }
  return identities;
}

class StaticRuntime final : public Runtime {
 public:
  absl::StatusOr<std::vector<Gpu*>> Gpus() override {
    absl::MutexLock lock(&gpus_mutex_);
    if (gpus_.empty()) {
      ZEROD_ASSIGN_OR_RETURN(const std::vector<Gpu::Identity> identities, Identify());
      for (const auto& identity : identities) gpus_.push_back(std::make_unique<CudaGpu>(identity));
    }
    std::vector<Gpu*> gpus;
    gpus.reserve(gpus_.size());
    for (const auto& gpu : gpus_) gpus.push_back(gpu.get());
    return gpus;
  }

  absl::StatusOr<Nccl*> LoadNccl(const std::string& path) override {
    absl::MutexLock lock(&nccl_mutex_);
    if (nccl_ == nullptr) {
      ZEROD_ASSIGN_OR_RETURN(nccl_, LoadNcclLibrary(path, WithContext));
    }
    return nccl_.get();
  }

 private:
  absl::Mutex gpus_mutex_;
  std::vector<std::unique_ptr<Gpu>> gpus_ ABSL_GUARDED_BY(gpus_mutex_);
  absl::Mutex nccl_mutex_;
  std::unique_ptr<Nccl> nccl_ ABSL_GUARDED_BY(nccl_mutex_);
};

}  // namespace

Runtime& CudaRuntime() {
  static auto* const runtime = new StaticRuntime;
  return *runtime;
}

}  // namespace zerod::gpu
