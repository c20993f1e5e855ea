// The runtime of a build without nvcc.
#include "common/gpu/runtime.h"
#include "common/status.h"

namespace zerod::gpu {
namespace {

class NoRuntime final : public Runtime {
 public:
  absl::StatusOr<std::vector<Gpu*>> Gpus() override { return Lacking(); }
  absl::StatusOr<Nccl*> LoadNccl(const std::string& /*path*/) override { return Lacking(); }

 private:
  static absl::Status Lacking() {
    return Refused(
        "this zerod was built without CUDA; build it again where nvcc 12.1 or newer is installed");
  }
};

}  // namespace

Runtime& CudaRuntime() {
  static auto* const runtime = new NoRuntime;
  return *runtime;
}

}  // namespace zerod::gpu
