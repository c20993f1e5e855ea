// In every kernel, blockIdx.y is the task and blockIdx.x the piece of it. A thread issues all its
// loads of a strip before it stores, since the compiler must assume that the arrays overlap.
//
// tests/emulator also compiles this file for the host. There `__grid_constant__` makes a parameter
// a reference, so it comes after the type.
#include <algorithm>
#include <tuple>
#include <variant>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/strips.h"

namespace zerod::kernels::cuda {
namespace {

constexpr uint32_t kThreads = 256;
constexpr uint32_t kWarps = kThreads / kLanes;

// Parameters of more than 4 KiB need CUDA 12.1.
template <typename Task>
struct Batch {
  static constexpr size_t kTasks = 256;
  Task tasks[kTasks];
};

__device__ uint32_t Warp() { return threadIdx.x / kLanes; }

// Adds in a fixed order. Only thread 0 gets the result.
template <typename T>
__device__ T BlockSum(T value) {
  __shared__ T of_warp[kWarps];
#pragma unroll
  for (uint32_t distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_down_sync(kAllLanes, value, distance);
  }
  if (Lane() == 0) of_warp[Warp()] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (uint32_t warp = 1; warp < kWarps; ++warp) value += of_warp[warp];
  }
  return value;
}

// Accumulate and norm. A block takes a tile, whose strips go to its warps round-robin.

constexpr uint32_t kSumPerLane = 16;
constexpr uint32_t kSumStrip = kSumPerLane * kLanes;
static_assert(kTileElements % (kWarps * kSumStrip) == 0);

// Calls visit(index of the strip's first element, elements from there on) for this warp's strips.
template <typename Visit>
__device__ void ForEachStripOfTile(uint32_t count, const Visit& visit) {
  const uint32_t tile = blockIdx.x * uint32_t{kTileElements};
  const uint32_t end = min(count, tile + uint32_t{kTileElements});
#pragma unroll 1
  for (uint32_t at = tile + Warp() * kSumStrip; at < end; at += kWarps * kSumStrip) {
    visit(at, count - at);
  }
}

// A float's square is exact in double, so fusing it with the add changes nothing.
template <size_t N>
__device__ void AddSquares(const std::array<float, N>& values, double& squares) {
#pragma unroll
  for (const double value : values) squares = fma(value, value, squares);
}

// What Whole would give each lane, so that the order of the squares does not depend on alignment.
template <uint32_t N = kSumPerLane>
__device__ Floats<N> LoadInOrder(const float* strip, uint32_t count) {
  Floats<N> values;
#pragma unroll
  for (uint32_t i = 0; i < N; ++i) {
    const uint32_t index = Whole<N>::Index(i);
    values[i] = index < count ? strip[index] : 0;
  }
  return values;
}

__device__ void StoreTile(double squares, double* tiles) {
  squares = BlockSum(squares);
  if (threadIdx.x == 0) tiles[blockIdx.x] = squares;
}

template <typename Strip, typename T>
__device__ Floats<kSumPerLane> AccumulateStrip(const Strip& strip, const AccumulateTask& task,
                                               const T* gradient, float* sum) {
  // Adding -0 keeps every value, even the sign of a zero.
  Floats<kSumPerLane> sums;
#pragma unroll
  for (float& value : sums) value = -0.0F;
  if (task.mode == SumMode::kAdd) sums = strip.Load(sum);
  const Floats<kSumPerLane> terms = strip.Load(gradient);
#pragma unroll
  for (uint32_t i = 0; i < kSumPerLane; ++i) sums[i] += task.factor * terms[i];
  strip.Store(sums, sum);
  return sums;
}

// Returns this thread's part of the squares, if the task asks for them.
template <typename T>
__device__ double AccumulateTile(const AccumulateTask& task) {
  const auto* gradient = static_cast<const T*>(task.gradient);
  const bool aligned = Aligned(gradient, task.sum);
  double squares = 0;
  ForEachStripOfTile(task.count, [&](uint32_t at, uint32_t rest) {
    float* sum = task.sum + at;
    if (aligned && rest >= kSumStrip) {
      const auto sums = AccumulateStrip(Whole<kSumPerLane>{}, task, gradient + at, sum);
      if (task.tiles != nullptr) AddSquares(sums, squares);
    } else {
      AccumulateStrip(Partial<kSumPerLane>{rest}, task, gradient + at, sum);
      __syncwarp();
      if (task.tiles != nullptr) AddSquares(LoadInOrder(sum, rest), squares);
    }
  });
  return squares;
}

__global__ void __launch_bounds__(kThreads, 4)
    AccumulateKernel(const Batch<AccumulateTask> __grid_constant__ batch) {
  const AccumulateTask task = batch.tasks[blockIdx.y];
  if (blockIdx.x * kTileElements >= task.count) return;
  const double squares = task.dtype == DType::kBFloat16  ? AccumulateTile<BFloat16>(task)
                         : task.dtype == DType::kFloat16 ? AccumulateTile<Float16>(task)
                                                         : AccumulateTile<float>(task);
  if (task.tiles != nullptr) StoreTile(squares, task.tiles);
}

__global__ void __launch_bounds__(kThreads, 4)
    NormKernel(const Batch<NormTask> __grid_constant__ batch) {
  const NormTask task = batch.tasks[blockIdx.y];
  if (blockIdx.x * kTileElements >= task.count) return;
  double squares = 0;
  ForEachStripOfTile(task.count, [&](uint32_t at, uint32_t rest) {
    if (Aligned(task.values) && rest >= kSumStrip) {
      AddSquares(Whole<kSumPerLane>{}.Load(task.values + at), squares);
    } else {
      AddSquares(LoadInOrder(task.values + at, rest), squares);
    }
  });
  StoreTile(squares, task.tiles);
}

// Update. Each warp takes one strip.

constexpr uint32_t kUpdatePerLane = 8;
constexpr uint32_t kUpdateStrip = kUpdatePerLane * kLanes;

template <typename V>
__device__ V Splat(float value) {
  return value;
}

__device__ float Sqrt(float value) { return __fsqrt_rn(value); }
__device__ float IfGreater(float a, float b, float x, float y) { return a > b ? x : y; }

#define ZEROD_RULE_FUNCTION __device__ __forceinline__
#include "kernels/rules-inl.h"

template <typename Model, typename Strip, typename R>
__device__ void UpdateStrip(const Strip& strip, const R& rule, const UpdateTask& task,
                            uint32_t at) {
  static_assert(R::kSlots <= kMaxSlots);
  const Floats<kUpdatePerLane> sums = strip.Load(task.sum + at);
  Floats<kUpdatePerLane> weights = strip.Load(task.master + at);
  Floats<kUpdatePerLane> slots[kMaxSlots];
#pragma unroll
  for (size_t s = 0; s != R::kSlots; ++s) slots[s] = strip.Load(task.slots[s] + at);
#pragma unroll
  for (uint32_t i = 0; i < kUpdatePerLane; ++i) {
    float state[kMaxSlots] = {};
#pragma unroll
    for (size_t s = 0; s != R::kSlots; ++s) state[s] = slots[s][i];
    weights[i] = Apply(WithTrustRatio(rule, task.trust_ratio), sums[i], weights[i], state);
#pragma unroll
    for (size_t s = 0; s != R::kSlots; ++s) slots[s][i] = state[s];
  }
  strip.Store(weights, task.master + at);
#pragma unroll
  for (size_t s = 0; s != R::kSlots; ++s) strip.Store(slots[s], task.slots[s] + at);
  if constexpr (!std::is_same_v<Model, float>) {
    strip.Store(weights, static_cast<Model*>(task.model) + at);
  }
}

// A thread keeps a strip of each slot in registers, so with more slots fewer blocks fit at once.
template <typename R, typename Model>
__global__ void __launch_bounds__(kThreads, R::kSlots > 2 ? 3 : 4)
    UpdateKernel(const Batch<UpdateTask> __grid_constant__ batch, const R __grid_constant__ rule) {
  const UpdateTask& task = batch.tasks[blockIdx.y];
  const uint32_t at = (blockIdx.x * kWarps + Warp()) * kUpdateStrip;
  if (at >= task.count) return;
  bool aligned = Aligned(task.sum, task.master);
#pragma unroll
  for (size_t s = 0; s != R::kSlots; ++s) aligned &= Aligned(task.slots[s]);
  if constexpr (!std::is_same_v<Model, float>) aligned &= Aligned(task.model);
  if (aligned && task.count - at >= kUpdateStrip) {
    UpdateStrip<Model>(Whole<kUpdatePerLane>{}, rule, task, at);
  } else {
    UpdateStrip<Model>(Partial<kUpdatePerLane>{task.count - at}, rule, task, at);
  }
}

// Probe. A block takes a tile, whose strips go to its warps round-robin.

// `load(array)` gives this lane's part of the strip, in Whole's order.
template <typename Load>
__device__ void ProbeStrip(const LambRule& rule, const ProbeTask& task, uint32_t rest,
                           const Load& load, double& weight_squares, double& direction_squares) {
  Floats<kUpdatePerLane> values = load(task.sum);
  const Floats<kUpdatePerLane> weights = load(task.master);
  const Floats<kUpdatePerLane> first = load(task.slots[0]);
  const Floats<kUpdatePerLane> second = load(task.slots[1]);
#pragma unroll
  for (uint32_t i = 0; i < kUpdatePerLane; ++i) {
    float slots[] = {first[i], second[i]};
    const float direction = Direction(rule, values[i], weights[i], slots);
    values[i] = Whole<kUpdatePerLane>::Index(i) < rest ? direction : 0;
  }
  AddSquares(weights, weight_squares);
  AddSquares(values, direction_squares);
}

__global__ void __launch_bounds__(kThreads, 3)
    ProbeKernel(const Batch<ProbeTask> __grid_constant__ batch,
                const LambRule __grid_constant__ rule) {
  const ProbeTask& task = batch.tasks[blockIdx.y];
  const uint32_t tile = blockIdx.x * uint32_t{kProbeTileElements};
  if (tile >= task.count) return;
  const uint32_t end = min(task.count, tile + uint32_t{kProbeTileElements});
  const bool aligned = Aligned(task.sum, task.master, task.slots[0], task.slots[1]);
  double weights = 0;
  double direction = 0;
#pragma unroll 1
  for (uint32_t at = tile + Warp() * kUpdateStrip; at < end; at += kWarps * kUpdateStrip) {
    const uint32_t rest = task.count - at;
    if (aligned && rest >= kUpdateStrip) {
      const auto load = [&](const float* run) { return Whole<kUpdatePerLane>{}.Load(run + at); };
      ProbeStrip(rule, task, kUpdateStrip, load, weights, direction);
    } else {
      const auto load = [&](const float* run) {
        return LoadInOrder<kUpdatePerLane>(run + at, rest);
      };
      ProbeStrip(rule, task, rest, load, weights, direction);
    }
  }
  weights = BlockSum(weights);
  __syncthreads();  // the next sum reuses the shared memory
  direction = BlockSum(direction);
  if (threadIdx.x != 0) return;
  task.tiles[2 * blockIdx.x] = weights;
  task.tiles[2 * blockIdx.x + 1] = direction;
}

// Copy and hash. A block takes a piece of so many bytes.

constexpr uint32_t kLoadsInFlight = 4;
constexpr uint32_t kPieceBytes = kThreads * kLoadsInFlight * sizeof(uint4);

template <typename Word>
__device__ void CopyPiece(std::byte* to, const std::byte* from, uint32_t bytes) {
  const uint32_t count = bytes / sizeof(Word);
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < count; first += kLoadsInFlight * kThreads) {
    Word words[kLoadsInFlight] = {};
#pragma unroll
    for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t index = first + i * kThreads;
      if (index < count) words[i] = reinterpret_cast<const Word*>(from)[index];
    }
#pragma unroll
    for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t index = first + i * kThreads;
      if (index < count) reinterpret_cast<Word*>(to)[index] = words[i];
    }
  }
  const uint32_t tail = count * sizeof(Word) + threadIdx.x;
  if (tail < bytes) to[tail] = from[tail];
}

__global__ void __launch_bounds__(kThreads, 4)
    CopyKernel(const Batch<CopyTask> __grid_constant__ batch) {
  const CopyTask task = batch.tasks[blockIdx.y];
  const uint32_t at = blockIdx.x * kPieceBytes;
  if (at >= task.bytes) return;
  const uint32_t bytes = min(task.bytes - at, kPieceBytes);
  if (Aligned(task.to, task.from)) {
    CopyPiece<uint4>(task.to + at, task.from + at, bytes);
  } else if (Aligned<uint32_t>(task.to, task.from)) {
    CopyPiece<uint32_t>(task.to + at, task.from + at, bytes);
  } else if (Aligned<uint16_t>(task.to, task.from)) {
    CopyPiece<uint16_t>(task.to + at, task.from + at, bytes);
  } else {
    CopyPiece<uint8_t>(task.to + at, task.from + at, bytes);
  }
}

// These two return this thread's part of a piece's hash.

__device__ uint64_t HashWholePiece(const std::byte* piece, uint64_t first_word) {
  ulonglong2 pairs[kLoadsInFlight];
#pragma unroll
  for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
    pairs[i] = reinterpret_cast<const ulonglong2*>(piece)[i * kThreads + threadIdx.x];
  }
  uint64_t hash = 0;
#pragma unroll
  for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
    const uint64_t index = first_word + 2 * threadIdx.x + 2 * i * kThreads;
    hash += HashWord(pairs[i].x, index) + HashWord(pairs[i].y, index + 1);
  }
  return hash;
}

__device__ uint64_t HashPartialPiece(const std::byte* piece, uint64_t first_word, uint32_t bytes) {
  uint64_t hash = 0;
#pragma unroll 1
  for (uint32_t at = threadIdx.x * 8; at < bytes; at += kThreads * 8) {
    uint64_t word = 0;
#pragma unroll
    for (uint32_t i = 0; i < 8; ++i) {
      word |= static_cast<uint64_t>(at + i < bytes ? piece[at + i] : std::byte{0}) << (8 * i);
    }
    hash += HashWord(word, first_word + at / 8);
  }
  return hash;
}

__global__ void __launch_bounds__(kThreads, 4)
    HashKernel(const Batch<HashTask> __grid_constant__ batch) {
  const HashTask task = batch.tasks[blockIdx.y];
  const uint32_t at = blockIdx.x * kPieceBytes;
  if (at >= task.bytes) return;
  const uint32_t bytes = min(task.bytes - at, kPieceBytes);
  const uint64_t first_word = task.first_word + at / 8;
  const uint64_t hash = BlockSum(Aligned(task.values) && bytes == kPieceBytes
                                     ? HashWholePiece(task.values + at, first_word)
                                     : HashPartialPiece(task.values + at, first_word, bytes));
  // Integers add up to the same in any order.
  if (threadIdx.x == 0) atomicAdd(reinterpret_cast<unsigned long long*>(task.hash), hash);
}

// The host's side.

// A block takes `per_block` of a task's `size`. `rule` is the kernel's second parameter, if any.
template <typename... Parameters, typename Task, typename... R>
cudaError_t LaunchBatches(cudaStream_t stream, void (*kernel)(Parameters...),
                          std::span<const Task> tasks, uint32_t Task::*size, uint32_t per_block,
                          R... rule) {
  static_assert(
      std::is_same_v<std::tuple<std::decay_t<Parameters>...>, std::tuple<Batch<Task>, R...>>);
  Batch<Task> batch{};  // NOLINT(bugprone-invalid-enum-default-initialization)
  void* parameters[] = {&batch, &rule...};
  while (!tasks.empty()) {
    uint32_t count = 0;
    uint32_t largest = 0;
    for (; !tasks.empty() && count < batch.kTasks; tasks = tasks.subspan(1)) {
      if (tasks.front().*size == 0) continue;
      largest = std::max(largest, tasks.front().*size);
      batch.tasks[count++] = tasks.front();
    }
    if (count == 0) break;
    const dim3 grid((largest - 1) / per_block + 1, count);
    const cudaError_t error = cudaLaunchKernel(kernel, grid, kThreads, parameters, 0, stream);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

template <typename... Kernels>
cudaError_t Load(Kernels*... kernels) {
  for (const void* kernel : {reinterpret_cast<const void*>(kernels)...}) {
    cudaFuncAttributes unused;
    const cudaError_t error = cudaFuncGetAttributes(&unused, kernel);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

template <typename... R>
cudaError_t LoadAll(const std::variant<R...>& /*rules*/) {
  return Load(&AccumulateKernel, &NormKernel, &CopyKernel, &HashKernel, &ProbeKernel,
              &UpdateKernel<R, float>..., &UpdateKernel<R, BFloat16>...,
              &UpdateKernel<R, Float16>...);
}

}  // namespace

cudaError_t LoadKernels() { return LoadAll(Rule{}); }

cudaError_t Launch(cudaStream_t stream, std::span<const AccumulateTask> tasks) {
  return LaunchBatches(stream, AccumulateKernel, tasks, &AccumulateTask::count, kTileElements);
}

cudaError_t Launch(cudaStream_t stream, std::span<const NormTask> tasks) {
  return LaunchBatches(stream, NormKernel, tasks, &NormTask::count, kTileElements);
}

cudaError_t Launch(cudaStream_t stream, std::span<const CopyTask> tasks) {
  return LaunchBatches(stream, CopyKernel, tasks, &CopyTask::bytes, kPieceBytes);
}

cudaError_t Launch(cudaStream_t stream, std::span<const HashTask> tasks) {
  return LaunchBatches(stream, HashKernel, tasks, &HashTask::bytes, kPieceBytes);
}

cudaError_t Launch(cudaStream_t stream, const Rule& rule, DType model_dtype,
                   std::span<const UpdateTask> tasks) {
  return std::visit(
      [&]<typename R>(const R& chosen) {
        const auto kernel = VisitElement(
            model_dtype, []<typename Model>(Model) { return &UpdateKernel<R, Model>; });
        return LaunchBatches(stream, kernel, tasks, &UpdateTask::count, kWarps * kUpdateStrip,
                             chosen);
      },
      rule);
}

cudaError_t Launch(cudaStream_t stream, const LambRule& rule, std::span<const ProbeTask> tasks) {
  return LaunchBatches(stream, ProbeKernel, tasks, &ProbeTask::count, kProbeTileElements, rule);
}

}  // namespace zerod::kernels::cuda
