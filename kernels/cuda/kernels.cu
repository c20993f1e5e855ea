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
__device__ Floats<kSumPerLane> LoadInOrder(const float* strip, uint32_t count) {
  Floats<kSumPerLane> values;
#pragma unroll
  for (uint32_t i = 0; i < kSumPerLane; ++i) {
    const uint32_t index = Whole<kSumPerLane>::Index(i);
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

// Update. Each warp takes one row.

template <typename V>
__device__ V Splat(float value) {
  return value;
}

__device__ float Sqrt(float value) { return __fsqrt_rn(value); }
__device__ float IfGreater(float a, float b, float x, float y) { return a > b ? x : y; }

using namespace scalar;  // NOLINT(google-build-using-namespace)

#define ZEROD_RULE_FUNCTION __device__ __forceinline__
#include "kernels/encodings-inl.h"
#include "kernels/rules-inl.h"

using RowValues = Floats<Row::size()>;

ZEROD_RULE_FUNCTION RowValues DecodeRow(const Row& row, const EncodedArray& array) {
  const uint32_t at = row.begin;
  if (array.encoding == Encoding::kFloat32) return row.Read(array.Codes<float>(at));
  RowValues values;
  if (array.encoding == Encoding::kBFloat16) {
    DecodeBFloat16(row, row.Read(array.Codes<int16_t>(at)).data(), values.data());
  } else if (array.encoding == Encoding::kBlock8) {
    DecodeBlock8(row, row.Read(array.Codes<int8_t>(at)).data(), array.Header(at), values.data());
  } else if (array.encoding == Encoding::kRemainder16) {
    DecodeRemainder16(row, row.Read(array.Weights(at)).data(),
                      row.Read(array.Codes<int16_t>(at)).data(), array.Header(at), values.data());
  } else {
    DecodeRemainder8(row, row.Read(array.Weights(at)).data(),
                     row.Read(array.Codes<int8_t>(at)).data(), values.data());
  }
  return values;
}

// A vote or a shuffle has made every lane read the old header before the first one writes the new.
ZEROD_RULE_FUNCTION void EncodeRow(const Row& row, const EncodedArray& array, RowValues values,
                                   Noise noise) {
  const uint32_t at = row.begin;
  if (array.encoding == Encoding::kFloat32) return row.Write(values, array.Codes<float>(at));
  values = row.Clip(values);
  Row::Part<int16_t> halves;
  RowHeader header = 0;
  if (array.encoding == Encoding::kBFloat16) {
    EncodeBFloat16(row, values.data(), noise, halves.data());
    row.Write(halves, array.Codes<int16_t>(at));
  } else if (array.encoding == Encoding::kBlock8) {
    Row::Part<int8_t> codes;
    header = EncodeBlock8(row, values.data(), noise, codes.data());
    row.Write(codes, array.Codes<int8_t>(at));
  } else if (array.encoding == Encoding::kRemainder16) {
    Row::Part<int16_t> codes;
    header = EncodeRemainder16(row, values.data(), halves.data(), codes.data());
    row.Write(codes, array.Codes<int16_t>(at));
    row.Write(halves, array.Weights(at));
  } else {
    Row::Part<int8_t> codes;
    EncodeRemainder8(row, values.data(), noise, halves.data(), codes.data());
    row.Write(codes, array.Codes<int8_t>(at));
    row.Write(halves, array.Weights(at));
  }
  if (HasHeaders(array.encoding) && Lane() == 0) array.Header(at) = header;
}

// These let the compiler leave out the encodings that such an array never has.
ZEROD_RULE_FUNCTION EncodedArray MasterOf(const UpdateTask& task) {
  const Encoding encoding = task.encodings.master;
  return {IsRemainder(encoding) ? encoding : Encoding::kFloat32, task.master, task.model,
          task.count};
}

ZEROD_RULE_FUNCTION EncodedArray SlotOf(const UpdateTask& task, size_t slot) {
  const Encoding encoding = task.encodings.slots;
  return {IsRemainder(encoding) ? Encoding::kFloat32 : encoding, task.slots[slot], nullptr,
          task.count};
}

template <typename Half>
ZEROD_RULE_FUNCTION void StoreNarrowed(const Row& row, const RowValues& values, void* model) {
  Row::Part<uint16_t> halves;
#pragma unroll
  for (uint32_t i = 0; i < Row::size(); ++i) halves[i] = Pack(Half{}, values[i]);
  row.Write(halves, static_cast<uint16_t*>(model) + row.begin);
}

// A thread keeps its part of each slot's row in registers, so with more slots fewer blocks fit.
template <typename R>
__global__ void __launch_bounds__(kThreads, R::kSlots > 2 ? 3 : 4)
    UpdateKernel(const Batch<UpdateTask> __grid_constant__ batch, const R __grid_constant__ rule,
                 const DType __grid_constant__ model_dtype) {
  static_assert(R::kSlots <= kMaxSlots);
  const UpdateTask& task = batch.tasks[blockIdx.y];
  const uint32_t at = (blockIdx.x * kWarps + Warp()) * kRowElements;
  if (at >= task.count) return;
  const Row row{{}, at, task.count - at};
  const RowValues sums = row.Read(task.sum + at);
  RowValues slots[kMaxSlots];
#pragma unroll
  for (size_t s = 0; s != R::kSlots; ++s) slots[s] = DecodeRow(row, SlotOf(task, s));
  RowValues weights = DecodeRow(row, MasterOf(task));
#pragma unroll
  for (uint32_t i = 0; i < Row::size(); ++i) {
    float state[kMaxSlots] = {};
#pragma unroll
    for (size_t s = 0; s != R::kSlots; ++s) state[s] = slots[s][i];
    weights[i] = Apply(WithTrustRatio(rule, task.trust_ratio), sums[i], weights[i], state);
#pragma unroll
    for (size_t s = 0; s != R::kSlots; ++s) slots[s][i] = state[s];
  }
  const Noise noise = task.noise.From(at);
#pragma unroll
  for (size_t s = 0; s != R::kSlots; ++s) {
    EncodeRow(row, SlotOf(task, s), slots[s], noise.OfSlot(s));
  }
  EncodeRow(row, MasterOf(task), weights, noise);
  if (IsRemainder(task.encodings.master)) return;
  if (model_dtype == DType::kBFloat16) StoreNarrowed<BFloat16>(row, weights, task.model);
  if (model_dtype == DType::kFloat16) StoreNarrowed<Float16>(row, weights, task.model);
}

// Probe. A block takes a tile, whose rows go to its warps round-robin.

__global__ void __launch_bounds__(kThreads, 3)
    ProbeKernel(const Batch<ProbeTask> __grid_constant__ batch,
                const LambRule __grid_constant__ rule) {
  const UpdateTask& task = batch.tasks[blockIdx.y].arrays;
  const uint32_t tile = blockIdx.x * uint32_t{kProbeTileElements};
  if (tile >= task.count) return;
  const uint32_t end = min(task.count, tile + uint32_t{kProbeTileElements});
  double weight_squares = 0;
  double direction_squares = 0;
#pragma unroll 1
  for (uint32_t at = tile + Warp() * kRowElements; at < end; at += kWarps * kRowElements) {
    const Row row{{}, at, task.count - at};
    RowValues values = row.Read(task.sum + at);
    const RowValues first = DecodeRow(row, SlotOf(task, 0));
    const RowValues second = DecodeRow(row, SlotOf(task, 1));
    const RowValues weights = DecodeRow(row, MasterOf(task));
#pragma unroll
    for (uint32_t i = 0; i < Row::size(); ++i) {
      float slots[] = {first[i], second[i]};
      values[i] = Direction(rule, values[i], weights[i], slots);
    }
    AddSquares(weights, weight_squares);
    AddSquares(row.Clip(values), direction_squares);
  }
  weight_squares = BlockSum(weight_squares);
  __syncthreads();  // the next sum reuses the shared memory
  direction_squares = BlockSum(direction_squares);
  if (threadIdx.x != 0) return;
  double* const tiles = batch.tasks[blockIdx.y].tiles + size_t{2} * blockIdx.x;
  tiles[0] = weight_squares;
  tiles[1] = direction_squares;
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

// Returns a task's size, in the unit in which its kernel divides it among blocks.
template <typename Task>
uint32_t SizeOf(const Task& task) {
  return task.count;
}
uint32_t SizeOf(const ProbeTask& task) { return task.arrays.count; }
uint32_t SizeOf(const CopyTask& task) { return task.bytes; }
uint32_t SizeOf(const HashTask& task) { return task.bytes; }

// A block takes `per_block` of a task's size. `rule` is the kernel's further parameters, if any.
template <typename... Parameters, typename Task, typename... R>
cudaError_t LaunchBatches(cudaStream_t stream, void (*kernel)(Parameters...),
                          std::span<const Task> tasks, uint32_t per_block, R... rule) {
  static_assert(
      std::is_same_v<std::tuple<std::decay_t<Parameters>...>, std::tuple<Batch<Task>, R...>>);
  Batch<Task> batch{};  // NOLINT(bugprone-invalid-enum-default-initialization)
  void* parameters[] = {&batch, &rule...};
  while (!tasks.empty()) {
    uint32_t count = 0;
    uint32_t largest = 0;
    for (; !tasks.empty() && count < batch.kTasks; tasks = tasks.subspan(1)) {
      if (SizeOf(tasks.front()) == 0) continue;
      largest = std::max(largest, SizeOf(tasks.front()));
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
              &UpdateKernel<R>...);
}

}  // namespace

cudaError_t LoadKernels() { return LoadAll(Rule{}); }

cudaError_t Launch(cudaStream_t stream, std::span<const AccumulateTask> tasks) {
  return LaunchBatches(stream, AccumulateKernel, tasks, kTileElements);
}

cudaError_t Launch(cudaStream_t stream, std::span<const NormTask> tasks) {
  return LaunchBatches(stream, NormKernel, tasks, kTileElements);
}

cudaError_t Launch(cudaStream_t stream, std::span<const CopyTask> tasks) {
  return LaunchBatches(stream, CopyKernel, tasks, kPieceBytes);
}

cudaError_t Launch(cudaStream_t stream, std::span<const HashTask> tasks) {
  return LaunchBatches(stream, HashKernel, tasks, kPieceBytes);
}

cudaError_t Launch(cudaStream_t stream, const Rule& rule, DType model_dtype,
                   std::span<const UpdateTask> tasks) {
  return std::visit(
      [&]<typename R>(const R& chosen) {
        return LaunchBatches(stream, UpdateKernel<R>, tasks, kWarps * kRowElements, chosen,
                             model_dtype);
      },
      rule);
}

cudaError_t Launch(cudaStream_t stream, const LambRule& rule, std::span<const ProbeTask> tasks) {
  return LaunchBatches(stream, ProbeKernel, tasks, kProbeTileElements, rule);
}

}  // namespace zerod::kernels::cuda
