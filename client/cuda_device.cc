#include "client/cuda_device.h"

#include "common/gpu/await.h"
#include "common/status.h"

namespace zerod {
namespace client {

gpu::Runtime& RuntimeOf(Device::Cuda cuda) {
  return cuda.runtime != nullptr ? *cuda.runtime : gpu::CudaRuntime();
}

absl::StatusOr<gpu::Gpu*> FindGpu(Device::Cuda cuda) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<gpu::Gpu*> gpus, RuntimeOf(cuda).Gpus());
  if (static_cast<size_t>(cuda.ordinal) < gpus.size()) return gpus[cuda.ordinal];
  return Invalid("there is no GPU ", cuda.ordinal, "; this process sees ", gpus.size());
}

std::shared_ptr<void> PinForCuda(Device::Cuda cuda, std::span<std::byte> host) {
  const absl::StatusOr<gpu::Gpu*> gpu = FindGpu(cuda);
  return gpu.ok() ? (*gpu)->Pin(host).value_or(nullptr) : nullptr;
}

}  // namespace client

namespace {

struct OnCuda final : Device {
  absl::StatusOr<Event> Mark() override { return callers->Record(); }

  absl::StatusOr<Event> StartCopies(Direction direction, std::span<const Copy> copies) override {
    gpu::Stream& stream = direction == Direction::kToHost ? *to_host : *to_device;
    for (const Copy& copy : copies) {
      if (absl::Status status = stream.Copy(copy.to, copy.from, copy.bytes); !status.ok()) {
        gpu::Await(stream).IgnoreError();
        return status;
      }
    }
    return stream.Record();
  }

  absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> host) override {
    return client::PinForCuda(place, host);
  }

  std::optional<Cuda> cuda() const override { return place; }

  Cuda place;
  std::unique_ptr<gpu::Stream> callers;
  std::unique_ptr<gpu::Stream> to_host;
  std::unique_ptr<gpu::Stream> to_device;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Device>> CudaDevice(Device::Cuda gpu, void* stream) {
  auto device = std::make_shared<OnCuda>();
  device->place = gpu;
  ZEROD_ASSIGN_OR_RETURN(gpu::Gpu* const found, client::FindGpu(gpu));
  device->callers = found->Borrow(stream);
  ZEROD_ASSIGN_OR_RETURN(device->to_host, found->NewStream());
  ZEROD_ASSIGN_OR_RETURN(device->to_device, found->NewStream());
  return device;
}

absl::StatusOr<std::string> CudaUuid(Device::Cuda gpu) {
  ZEROD_ASSIGN_OR_RETURN(gpu::Gpu* const found, client::FindGpu(gpu));
  ZEROD_RETURN_IF_ERROR(found->NewStream().status());  // fails if the build has no kernels for it
  return found->identity().uuid;
}

}  // namespace zerod
