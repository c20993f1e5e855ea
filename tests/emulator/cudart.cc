#include "tests/emulator/cudart.h"

#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "tests/emulator/grid.h"

struct CUctx_st {};
struct CUstream_st {
  int gpu;
};
struct CUevent_st {
  int gpu;
  bool was_asked = false;
};

namespace zerod::emulator {
namespace {

constexpr size_t kTotalBytes = size_t{4} << 30;
constexpr size_t kAlignmentBytes = 256;

std::array<CUctx_st, 2> contexts;
thread_local CUcontext current = nullptr;

// Also what an IPC handle holds.
struct Allocation {
  pid_t owner;
  int fd;
  size_t bytes;

  size_t padded_bytes() const { return (bytes + page_bytes() - 1) / page_bytes() * page_bytes(); }
  static size_t page_bytes() { return getpagesize(); }
};

// Never destroyed, since threads may use it while the process exits.
struct Process {
  std::mutex mutex;
  std::map<const void*, Allocation> allocations;
  std::map<const std::byte*, size_t> pins;
};
Process& process = *new Process;  // NOLINT(bugprone-throwing-static-initialization)

cudaError_t Check(cudaStream_t stream = nullptr) {
  if (current == nullptr) return cudaErrorDeviceUninitialized;
  return stream == nullptr || stream->gpu == CurrentGpu() ? cudaSuccess
                                                          : cudaErrorInvalidResourceHandle;
}

void* Map(int fd, const Allocation& allocation) {
  const size_t padded_bytes = allocation.padded_bytes();
  void* const pages = mmap(nullptr, padded_bytes + Allocation::page_bytes(), PROT_NONE,
                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED ||
      mmap(pages, padded_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) != pages) {
    return nullptr;
  }
  void* const start = static_cast<std::byte*>(pages) + padded_bytes - allocation.bytes;
  const std::lock_guard lock(process.mutex);
  process.allocations[start] = allocation;
  return start;
}

cudaError_t Unmap(void* start, bool is_own) {
  const std::lock_guard lock(process.mutex);
  const auto found = process.allocations.find(start);
  if (found == process.allocations.end() || (found->second.owner == getpid()) != is_own) {
    std::abort();  // zerod ignores what a release returns
  }
  const Allocation allocation = process.allocations.extract(found).mapped();
  munmap(static_cast<std::byte*>(start) + allocation.bytes - allocation.padded_bytes(),
         allocation.padded_bytes() + Allocation::page_bytes());
  if (is_own) close(allocation.fd);
  return cudaSuccess;
}

}  // namespace

int CurrentGpu() { return current == nullptr ? -1 : static_cast<int>(current - contexts.data()); }

cudaError_t Launch(dim3 blocks, dim3 threads, cudaStream_t stream,
                   absl::FunctionRef<void()> kernel) {
  if (const cudaError_t error = Check(stream)) return error;
  if (blocks.x == 0 || blocks.y == 0 || blocks.y > 65535 || blocks.z != 1 || threads.x > 1024 ||
      threads.x % kWarpThreads != 0 || threads.y * threads.z != 1) {
    return cudaErrorInvalidConfiguration;
  }
  return RunGrid(blocks, threads.x, kernel) ? cudaSuccess : cudaErrorLaunchFailure;
}

}  // namespace zerod::emulator

using namespace zerod::emulator;

CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "an error of the emulator"; }
const char* cudaGetErrorName(cudaError_t error) {
  thread_local std::string name;
  return (name = std::to_string(error)).c_str();
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && *visible == '\0') return cudaErrorNoDevice;
  return *count = contexts.size(), cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int gpu) {
  *device = {.name = "Emulated", .totalGlobalMem = kTotalBytes};
  std::memset(device->uuid.bytes, 0xE0 + gpu, sizeof(device->uuid.bytes));
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) { return current = &contexts.at(gpu), cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return Check(); }

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = *total_bytes = kTotalBytes;
  return Check();
}

cudaError_t cudaMalloc(void** start, size_t bytes) {
  if (const cudaError_t error = Check()) return error;
  if (bytes > kTotalBytes) return cudaErrorMemoryAllocation;
  const Allocation allocation{getpid(), memfd_create("emulated-gpu", MFD_CLOEXEC),
                              (bytes + kAlignmentBytes - 1) / kAlignmentBytes * kAlignmentBytes};
  if (ftruncate(allocation.fd, static_cast<off_t>(allocation.padded_bytes())) != 0 ||
      (*start = Map(allocation.fd, allocation)) == nullptr) {
    return cudaErrorOperatingSystem;
  }
  std::memset(*start, 0xFF, allocation.bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* start) { return Unmap(start, /*is_own=*/true); }

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* start) {
  const std::lock_guard lock(process.mutex);
  const auto found = process.allocations.find(start);
  if (found == process.allocations.end()) return cudaErrorInvalidValue;
  std::memcpy(handle->reserved, &found->second, sizeof(Allocation));
  return Check();
}

cudaError_t cudaIpcOpenMemHandle(void** start, cudaIpcMemHandle_t handle, unsigned) {
  if (const cudaError_t error = Check()) return error;
  Allocation allocation;
  std::memcpy(&allocation, handle.reserved, sizeof(Allocation));
  if (allocation.owner == getpid()) return cudaErrorInvalidValue;
  const std::string path =
      "/proc/" + std::to_string(allocation.owner) + "/fd/" + std::to_string(allocation.fd);
  const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (fd < 0) return cudaErrorMapBufferObjectFailed;
  *start = Map(fd, allocation);
  close(fd);
  return *start == nullptr ? cudaErrorMapBufferObjectFailed : cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* start) { return Unmap(start, /*is_own=*/false); }

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  const auto* const first = static_cast<const std::byte*>(start);
  const std::lock_guard lock(process.mutex);
  for (const auto& [other, other_bytes] : process.pins) {
    if (first < other + other_bytes && other < first + bytes) {
      return cudaErrorHostMemoryAlreadyRegistered;
    }
  }
  process.pins[first] = bytes;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* start) {
  const std::lock_guard lock(process.mutex);
  if (process.pins.erase(static_cast<std::byte*>(start)) == 0) std::abort();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return Check();
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  if (const cudaError_t error = Check()) return error;
  return *stream = new CUstream_st{CurrentGpu()}, cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return delete stream, cudaSuccess; }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return std::memcpy(to, from, bytes), Check(stream);
}

cudaError_t cudaMemsetAsync(void* start, int value, size_t bytes, cudaStream_t stream) {
  return std::memset(start, value, bytes), Check(stream);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  if (const cudaError_t error = Check()) return error;
  return *event = new CUevent_st{CurrentGpu()}, cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return event->gpu == CurrentGpu() ? Check(stream) : cudaErrorInvalidResourceHandle;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::lock_guard lock(process.mutex);
  return std::exchange(event->was_asked, true) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
