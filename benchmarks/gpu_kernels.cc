// The bandwidth of each CUDA kernel on the first GPU, beside that of a device-to-device copy.
// Bytes read and bytes written both count. Times are the host's, so they include the launches.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <limits>
#include <random>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "common/gpu/runtime.h"
#include "common/status.h"
#include "kernels/kernels.h"

namespace zerod::benchmarks {
namespace {

namespace cuda = kernels::cuda;
using kernels::Encoding;
using kernels::SumMode;

constexpr size_t kElements = 124'439'808;  // GPT-2's
constexpr size_t kChunkElements = cuda::kMaxTaskElements;
constexpr size_t kChunks = (kElements + kChunkElements - 1) / kChunkElements;
constexpr size_t kArrayBytes = kChunkElements * sizeof(float);

// A chunk's arrays lie one after another. The model's holds 16-bit elements.
enum Array : size_t { kSum, kMaster, kFirstSlot, kSecondSlot, kModel };
constexpr size_t kChunkBytes = kModel * kArrayBytes + kArrayBytes / 2;

constexpr double kTargetRatio = 0.85;
constexpr int kSamples = 15;
constexpr int kPassesPerSample = 8;

class Bench {
 public:
  absl::Status Run() {
    ZEROD_RETURN_IF_ERROR(SetUp());
    ZEROD_RETURN_IF_ERROR(DeviceCopy());
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      ZEROD_RETURN_IF_ERROR(Accumulate("accumulate, start", SumMode::kStart, dtype, 0));
      ZEROD_RETURN_IF_ERROR(Accumulate("accumulate, add", SumMode::kAdd, dtype, 0));
      ZEROD_RETURN_IF_ERROR(Accumulate("accumulate, misaligned", SumMode::kAdd, dtype, 1));
    }
    ZEROD_RETURN_IF_ERROR(Fill());
    ZEROD_RETURN_IF_ERROR(Norm());
    ZEROD_RETURN_IF_ERROR(Copy());
    ZEROD_RETURN_IF_ERROR(Hash());
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      ZEROD_RETURN_IF_ERROR(Update("update, SGD", Sgd{}, dtype));
      ZEROD_RETURN_IF_ERROR(Update("update, momentum", Sgd{.momentum = 0.9}, dtype));
      ZEROD_RETURN_IF_ERROR(Update("update, AdamW", Adam{.weight_decay = 0.01}, dtype));
      ZEROD_RETURN_IF_ERROR(Update("update, LAMB", Lamb{.weight_decay = 0.01}, dtype));
      ZEROD_RETURN_IF_ERROR(Update("update, Lion", Lion{.lr = 1e-5}, dtype));
      ZEROD_RETURN_IF_ERROR(Fill());
      ZEROD_RETURN_IF_ERROR(Update("update, Adagrad", Adagrad{.lr = 1e-5}, dtype));
      ZEROD_RETURN_IF_ERROR(Fill());
    }
    ZEROD_RETURN_IF_ERROR(Probe());
    ZEROD_RETURN_IF_ERROR(
        Update("update, AdamW, bf16", Adam{}, DType::kBFloat16, Encoding::kBFloat16));
    ZEROD_RETURN_IF_ERROR(
        Update("update, AdamW, int8", Adam{}, DType::kBFloat16, Encoding::kBlock8));
    ZEROD_RETURN_IF_ERROR(DeviceCopy());  // again, to show any drift
    absl::PrintF("The slowest update over the copy: %.3f; the target is %g: %s\n", slowest_update_,
                 kTargetRatio, slowest_update_ >= kTargetRatio ? "met" : "missed");
    return absl::OkStatus();
  }

 private:
  absl::Status SetUp() {
    ZEROD_ASSIGN_OR_RETURN(const std::vector<gpu::Gpu*> gpus, gpu::CudaRuntime().Gpus());
    gpu::Gpu& gpu = *gpus.front();
    ZEROD_ASSIGN_OR_RETURN(stream_, gpu.NewStream());
    ZEROD_ASSIGN_OR_RETURN(state_, gpu.Allocate(kChunks * kChunkBytes));
    ZEROD_ASSIGN_OR_RETURN(flat_, gpu.Allocate(kChunks * kArrayBytes));
    ZEROD_ASSIGN_OR_RETURN(results_, gpu.Allocate(kChunks * cuda::kTiles * sizeof(double)));
    absl::PrintF("%s, %d elements, medians of %d\n", gpu.Name(), kElements, kSamples);
    absl::PrintF("%-24s %-9s %8s %8s %8s\n", "", "", "ms", "GB/s", "of copy");
    return Fill();
  }

  // Ordinary numbers everywhere, also when read as bfloat16: zeros are cheaper to move, and both
  // they and subnormals are dearer to divide.
  absl::Status Fill() {
    std::mt19937 random(1);
    std::uniform_real_distribution<float> uniform(0.01F, 1);
    std::vector<float> values(kChunkBytes / 2);
    for (float& value : values) value = uniform(random);
    std::vector<std::byte> chunk(kChunkBytes);
    kernels::Narrow(values.data(), DType::kBFloat16, chunk.data(), values.size());
    ZEROD_RETURN_IF_ERROR(stream_->Copy(state_.get(), chunk.data(), kChunkBytes));
    for (size_t i = 1; i < kChunks; ++i) {
      ZEROD_RETURN_IF_ERROR(stream_->Copy(At(i, kSum), state_.get(), kChunkBytes));
    }
    ZEROD_RETURN_IF_ERROR(stream_->Copy(flat_.get(), state_.get(), kChunks * kArrayBytes));
    ZEROD_RETURN_IF_ERROR(stream_->Zero(results_.get(), kChunks * cuda::kTiles * sizeof(double)));
    return Finish();
  }

  absl::Status Finish() {
    ZEROD_ASSIGN_OR_RETURN(const gpu::Event event, stream_->Record());
    for (bool ended = false; !ended;) {
      ZEROD_ASSIGN_OR_RETURN(ended, event());
    }
    return absl::OkStatus();
  }

  // The first measurement is the one that the others are compared with.
  absl::Status Measure(const char* name, DType dtype, size_t bytes_per_element,
                       absl::FunctionRef<absl::Status()> pass) {
    ZEROD_RETURN_IF_ERROR(pass());
    ZEROD_RETURN_IF_ERROR(Finish());
    std::vector<double> times_s;
    for (int sample = 0; sample < kSamples; ++sample) {
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < kPassesPerSample; ++i) ZEROD_RETURN_IF_ERROR(pass());
      ZEROD_RETURN_IF_ERROR(Finish());
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      times_s.push_back(elapsed.count() / kPassesPerSample);
    }
    std::sort(times_s.begin(), times_s.end());
    const double time_s = times_s[kSamples / 2];
    const double gb_per_s = static_cast<double>(kElements * bytes_per_element) / time_s / 1e9;
    if (copy_gb_per_s_ == 0) copy_gb_per_s_ = gb_per_s;
    last_ratio_ = gb_per_s / copy_gb_per_s_;
    absl::PrintF("%-24s %-9s %8.3f %8.0f %8.3f\n", name, std::string(Name(dtype)), time_s * 1e3,
                 gb_per_s, last_ratio_);
    return absl::OkStatus();
  }

  template <typename T = std::byte>
  T* At(size_t chunk, Array array) {
    return reinterpret_cast<T*>(state_.get() + chunk * kChunkBytes + array * kArrayBytes);
  }

  double* Tiles(size_t chunk) {
    return reinterpret_cast<double*>(results_.get()) + chunk * cuda::kTiles;
  }

  // Returns one task for each chunk, from make(chunk, its elements).
  template <typename Make>
  static auto Tasks(const Make& make) {
    std::vector<decltype(make(0, 0))> tasks;
    tasks.reserve(kChunks);
    for (size_t i = 0; i < kChunks; ++i) {
      tasks.push_back(make(i, std::min(kChunkElements, kElements - i * kChunkElements)));
    }
    return tasks;
  }

  // Within the state, whose contents it keeps ordinary; over gigabytes, as the updates are.
  absl::Status DeviceCopy() {
    constexpr size_t kBytes = kElements * 8;
    return Measure("device copy", DType::kUInt8, 16,
                   [&] { return stream_->Copy(state_.get() + kBytes, state_.get(), kBytes); });
  }

  absl::Status Accumulate(const char* name, SumMode mode, DType dtype, size_t offset) {
    const auto tasks = Tasks([&](size_t chunk, uint32_t count) {
      const std::byte* gradient =
          &flat_.get()[(chunk * kChunkElements + offset) * SizeBytes(dtype)];
      return cuda::AccumulateTask{
          gradient, At<float>(chunk, kSum), Tiles(chunk), 0.5F, count, dtype, mode};
    });
    return Measure(name, dtype, SizeBytes(dtype) + (mode == SumMode::kAdd ? 8 : 4),
                   [&] { return stream_->Launch(tasks); });
  }

  absl::Status Norm() {
    const auto tasks = Tasks([&](size_t chunk, uint32_t count) {
      return cuda::NormTask{At<float>(chunk, kSum), Tiles(chunk), count};
    });
    return Measure("norm", DType::kFloat32, 4, [&] { return stream_->Launch(tasks); });
  }

  absl::Status Probe() {
    const auto rule = std::get<kernels::LambRule>(kernels::PrepareRule(Lamb{}, 0.5F, 10));
    const auto tasks = Tasks([&](size_t chunk, uint32_t count) {
      return cuda::ProbeTask{UpdateTaskOf(chunk, count, {}), Tiles(chunk)};
    });
    return Measure("LAMB's norms", DType::kFloat32, 16,
                   [&] { return stream_->Launch(rule, tasks); });
  }

  absl::Status Copy() {
    const auto tasks = Tasks([&](size_t chunk, uint32_t count) {
      return cuda::CopyTask{flat_.get() + chunk * kArrayBytes, At(chunk, kMaster), 4 * count};
    });
    return Measure("copy", DType::kFloat32, 8, [&] { return stream_->Launch(tasks); });
  }

  absl::Status Hash() {
    const auto tasks = Tasks([&](size_t chunk, uint32_t count) {
      return cuda::HashTask{At(chunk, kMaster), reinterpret_cast<uint64_t*>(results_.get()),
                            chunk * kArrayBytes / 8, 4 * count};
    });
    return Measure("hash", DType::kFloat32, 4, [&] { return stream_->Launch(tasks); });
  }

  cuda::UpdateTask UpdateTaskOf(size_t chunk, uint32_t count, kernels::Encodings encodings) {
    return {.sum = At<float>(chunk, kSum),
            .master = At(chunk, kMaster),
            .slots = {At(chunk, kFirstSlot), At(chunk, kSecondSlot)},
            .model = At(chunk, kModel),
            .count = count,
            .encodings = encodings,
            .noise = kernels::Noise::OfUpdate(10)};
  }

  // A bfloat16 model has its masters as a daemon would with such slots.
  absl::Status Update(const char* name, const Hyperparameters& hyperparameters, DType dtype,
                      Encoding slots = Encoding::kFloat32) {
    const kernels::Rule rule = kernels::PrepareRule(hyperparameters, 0.5F, 10);
    const Encoding master = dtype == DType::kFloat32     ? Encoding::kFloat32
                            : slots == Encoding::kBlock8 ? Encoding::kRemainder8
                                                         : Encoding::kRemainder16;
    const auto tasks = Tasks([&](size_t chunk, uint32_t count) {
      return UpdateTaskOf(chunk, count, {master, slots});
    });
    const size_t state_bytes = CodeBytes(master) + (IsRemainder(master) ? 2 : 0) +
                               CodeBytes(slots) * kernels::SlotsOf(rule);
    const size_t bytes_per_element = 4 + 2 * state_bytes;
    ZEROD_RETURN_IF_ERROR(Measure(name, dtype, bytes_per_element,
                                  [&] { return stream_->Launch(rule, dtype, tasks); }));
    if (slots == Encoding::kFloat32) slowest_update_ = std::min(slowest_update_, last_ratio_);
    return absl::OkStatus();
  }

  std::unique_ptr<gpu::Stream> stream_;
  gpu::Memory state_;
  gpu::Memory flat_;  // gradients, and the copies of the weights
  gpu::Memory results_;
  double copy_gb_per_s_ = 0;
  double last_ratio_ = 0;
  double slowest_update_ = std::numeric_limits<double>::infinity();
};

}  // namespace
}  // namespace zerod::benchmarks

int main() {
  const absl::Status status = zerod::benchmarks::Bench().Run();
  if (!status.ok()) absl::FPrintF(stderr, "gpu_kernels_bench: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
