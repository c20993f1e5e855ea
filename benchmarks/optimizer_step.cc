// zerod's side of optimizer_step.py. Reads from stdin a pattern of float32 weights and then one of
// bfloat16 gradients, which it repeats over the model, and then one-letter commands: `s` times a
// daemon's mixed-precision step and `b` measures the memory's bandwidth. Prints a newline
// after each command, and the results as JSON at the end of the input.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <new>
#include <numeric>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "benchmarks/optimizer_step_bandwidth.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/kernels.h"

ABSL_FLAG(uint64_t, parameters, 0, "Size of the model");
ABSL_FLAG(uint64_t, pattern, 0, "Length of each pattern on stdin");
ABSL_FLAG(uint64_t, sample_stride, 0, "Distance between the weights to print");
ABSL_FLAG(int, threads, 1, "Threads in the pool");
ABSL_FLAG(std::string, rule, "AdamW", "AdamW, or with its own defaults Lion, Adagrad or LAMB");
ABSL_FLAG(std::string, state, "fp32",
          "fp32, bf16 or int8; or unsplit, for a float of each master and sum");
ABSL_FLAG(double, lr, 1e-3, "Learning rate");
ABSL_FLAG(double, eps, 1e-8, "Adam's epsilon");
ABSL_FLAG(double, weight_decay, 0, "Decoupled weight decay");
ABSL_FLAG(double, max_norm, 1, "Limit of the gradient's norm");

namespace zerod::benchmarks {
namespace {

constexpr size_t kChunkElements = size_t{1} << 18;

// Zeroed memory on huge pages, where the system grants them.
template <typename T>
class HugeArray {
 public:
  explicit HugeArray(size_t count, bool is_huge = true) : size_bytes_(count * sizeof(T)) {
    data_ = mmap(nullptr, size_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data_ == MAP_FAILED) throw std::bad_alloc();
    madvise(data_, size_bytes_, is_huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    std::fill_n(static_cast<std::byte*>(data_), size_bytes_, std::byte{0});
  }
  HugeArray(const HugeArray&) = delete;
  HugeArray& operator=(const HugeArray&) = delete;
  ~HugeArray() { munmap(data_, size_bytes_); }

  T& operator[](size_t index) const { return static_cast<T*>(data_)[index]; }

 private:
  size_t size_bytes_;
  void* data_;
};

// As much memory as a chunk has at most, for the loops that only move it.
struct Chunk {
  float values[9 * kChunkElements / 2];
};

// Its arrays are laid out as in a daemon whose chunks each get one push.
class Shard {
 public:
  Shard(size_t parameters, kernels::Encodings encodings, std::span<const float> weights,
        std::span<const uint16_t> gradients)
      : parameters_(parameters),
        encodings_(encodings),
        keeps_gradients_(IsRemainder(encodings.master)),
        master_bytes_(EncodedBytes(encodings.master, kChunkElements)),
        slot_bytes_(EncodedBytes(encodings.slots, kChunkElements)),
        chunk_bytes_(kModelBytes + master_bytes_ + 2 * slot_bytes_),
        squares_((parameters + kChunkElements - 1) / kChunkElements),
        state_(squares_.size() * chunk_bytes_),
        sums_(parameters, /*is_huge=*/!keeps_gradients_),
        gradient_(parameters) {
    std::vector<float> masters(kChunkElements);
    for (size_t c = 0; c < chunk_count(); ++c) {
      for (size_t i = 0; i < Elements(c); ++i) {
        masters[i] = weights[(c * kChunkElements + i) % weights.size()];
      }
      kernels::Encode(Masters(c), 0, Elements(c), masters.data());
    }
    for (size_t i = 0; i < parameters; ++i) gradient_[i] = gradients[i % gradients.size()];
  }

  size_t chunk_count() const { return squares_.size(); }

  // Returns the gradient's norm.
  double Accumulate(kernels::ThreadPool& pool) {
    pool.ParallelFor(chunk_count(), [&](size_t c) {
      const uint16_t* const gradient = &gradient_[c * kChunkElements];
      float* const sum = &sums_[c * kChunkElements];
      squares_[c] = keeps_gradients_
                        ? kernels::Keep(gradient, 1, sum, Elements(c))
                        : kernels::Accumulate(kernels::SumMode::kStart, DType::kBFloat16, gradient,
                                              1, sum, Elements(c));
    });
    return std::sqrt(std::accumulate(squares_.begin(), squares_.end(), 0.0));
  }

  // The whole model counts as one tensor.
  void Update(kernels::ThreadPool& pool, const Hyperparameters& rule, double clip, int step) {
    float trust_ratio = 1;
    if (const Lamb* lamb = std::get_if<Lamb>(&rule)) {
      std::atomic<double> weights = 0;
      std::atomic<double> direction = 0;
      pool.ParallelFor(chunk_count(), [&](size_t c) {
        const kernels::ProbedSquares squares = kernels::Probe(*lamb, Args(c, clip, step, 1));
        weights += squares.weights;
        direction += squares.direction;
      });
      trust_ratio = static_cast<float>(std::sqrt(weights / direction));
    }
    pool.ParallelFor(chunk_count(),
                     [&](size_t c) { kernels::Update(rule, Args(c, clip, step, trust_ratio)); });
  }

  float Master(size_t i) const {
    float value = 0;
    kernels::Decode(Masters(i / kChunkElements), i % kChunkElements, 1, &value);
    return value;
  }

  float Model(size_t i) const {
    float value = 0;
    kernels::Widen(DType::kBFloat16, Masters(i / kChunkElements).Weights(i % kChunkElements),
                   &value, 1);
    return value;
  }

 private:
  static constexpr size_t kModelBytes = kChunkElements * sizeof(uint16_t);

  kernels::EncodedArray Masters(size_t c) const {
    std::byte* const model = &state_[c * chunk_bytes_];
    return {encodings_.master, model + kModelBytes, model, Elements(c)};
  }

  kernels::UpdateArgs Args(size_t c, double clip, int step, float trust_ratio) const {
    std::byte* const slots = &state_[c * chunk_bytes_ + kModelBytes + master_bytes_];
    return {.sum = &sums_[c * kChunkElements],
            .sum_factor = static_cast<float>(clip),
            .master = Masters(c).bytes,
            .slots = {slots, slots + slot_bytes_},
            .model_dtype = DType::kBFloat16,
            .model = Masters(c).weights,
            .update_count = step,
            .count = Elements(c),
            .trust_ratio = trust_ratio,
            .encodings = encodings_,
            .noise = kernels::Noise::OfUpdate(step).From(c * kChunkElements),
            .kept_factor = keeps_gradients_ ? std::optional(1.0F) : std::nullopt};
  }

  size_t Elements(size_t c) const {
    return std::min(kChunkElements, parameters_ - c * kChunkElements);
  }

  size_t parameters_;
  kernels::Encodings encodings_;
  bool keeps_gradients_;
  size_t master_bytes_;
  size_t slot_bytes_;
  size_t chunk_bytes_;
  std::vector<float> squares_;
  HugeArray<std::byte> state_;
  HugeArray<float> sums_;
  HugeArray<uint16_t> gradient_;
};

// Named lists of numbers.
using Series = std::map<std::string, std::vector<double>>;

double Seconds(absl::FunctionRef<void()> work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Some hosts move all-zero lines faster than real data.
void FillWithNoise(const HugeArray<Chunk>& memory, size_t chunk_count) {
  std::vector<uint32_t> noise(sizeof(Chunk) / sizeof(uint32_t));
  std::generate(noise.begin(), noise.end(), std::mt19937());
  for (size_t c = 0; c < chunk_count; ++c) std::memcpy(&memory[c], noise.data(), sizeof(Chunk));
}

// Adds one measurement, in bytes per second, for each way of moving memory.
void MeasureBandwidth(kernels::ThreadPool& pool, const HugeArray<Chunk>& memory, size_t chunk_count,
                      Series& bandwidth) {
  for (const auto& [name, traffic] :
       {std::pair{"read", Traffic::kRead}, std::pair{"copy", Traffic::kCopy},
        std::pair{"in place", Traffic::kInPlace}}) {
    for (const size_t streams : {1, 4}) {
      for (const bool prefetch : {false, true}) {
        std::atomic<size_t> bytes = 0;
        const auto move = [&, kind = traffic](size_t c) {
          bytes += MoveMemory(kind, streams, prefetch, reinterpret_cast<uint32_t*>(&memory[c]),
                              sizeof(Chunk) / sizeof(uint32_t));
        };
        const double seconds = Seconds([&] { pool.ParallelFor(chunk_count, move); });
        bandwidth[absl::StrFormat("%s x%d%s", name, streams, prefetch ? ", prefetched" : "")]
            .push_back(static_cast<double>(bytes) / seconds);
      }
    }
  }
}

std::string ToJson(const Series& series) {
  const auto number = [](std::string* out, double x) { absl::StrAppendFormat(out, "%.9g", x); };
  const auto member = [&](std::string* out, const Series::value_type& entry) {
    absl::StrAppendFormat(out, R"("%s":[%s])", entry.first,
                          absl::StrJoin(entry.second, ",", number));
  };
  return absl::StrFormat("{%s}", absl::StrJoin(series, ",", member));
}

template <typename T>
bool ReadInput(std::vector<T>& values) {
  return std::fread(values.data(), sizeof(T), values.size(), stdin) == values.size();
}

int Run() {
  const size_t parameters = absl::GetFlag(FLAGS_parameters);
  const size_t stride = absl::GetFlag(FLAGS_sample_stride);
  std::vector<float> weights(absl::GetFlag(FLAGS_pattern));
  std::vector<uint16_t> gradients(weights.size());
  if (parameters == 0 || stride == 0 || weights.empty() || !ReadInput(weights) ||
      !ReadInput(gradients)) {
    std::fputs("Missing sizes or input: run this through benchmarks/optimizer_step.py.\n", stderr);
    return 2;
  }
  const Adam adam{.lr = absl::GetFlag(FLAGS_lr),
                  .eps = absl::GetFlag(FLAGS_eps),
                  .weight_decay = absl::GetFlag(FLAGS_weight_decay)};
  const std::map<std::string, Hyperparameters> rules = {
      {"AdamW", adam}, {"Lion", Lion{}}, {"Adagrad", Adagrad{}}, {"LAMB", Lamb{}}};
  const auto rule = rules.find(absl::GetFlag(FLAGS_rule));
  if (rule == rules.end()) {
    std::fputs("Unknown --rule: expected AdamW, Lion, Adagrad or LAMB.\n", stderr);
    return 2;
  }
  using kernels::Encoding;
  const std::map<std::string, kernels::Encodings> states = {
      {"unsplit", {}},
      {"fp32", {Encoding::kRemainder16, Encoding::kFloat32}},
      {"bf16", {Encoding::kRemainder16, Encoding::kBFloat16}},
      {"int8", {Encoding::kRemainder8, Encoding::kBlock8}}};
  const auto state = states.find(absl::GetFlag(FLAGS_state));
  if (state == states.end()) {
    std::fputs("Unknown --state: expected fp32, bf16, int8 or unsplit.\n", stderr);
    return 2;
  }
  kernels::ThreadPool pool(absl::GetFlag(FLAGS_threads));
  Shard shard(parameters, state->second, weights, gradients);
  const HugeArray<Chunk> scratch(shard.chunk_count());
  FillWithNoise(scratch, shard.chunk_count());

  Series results;
  Series bandwidth;
  int step = 0;
  for (int command = std::getchar(); command != EOF; command = std::getchar()) {
    if (command == 's') {
      results["step_s"].push_back(Seconds([&] {
        const double norm = shard.Accumulate(pool);
        const double clip = std::min(1.0, absl::GetFlag(FLAGS_max_norm) / (norm + 1e-6));
        shard.Update(pool, rule->second, clip, ++step);
        results["norm"] = {norm};
      }));
    } else if (command == 'b') {
      MeasureBandwidth(pool, scratch, shard.chunk_count(), bandwidth);
    } else {
      std::fputs("Unknown command: expected `s` or `b`.\n", stderr);
      return 2;
    }
    std::putchar('\n');
    std::fflush(stdout);
  }
  for (size_t i = 0; i < parameters; i += stride) {
    results["master"].push_back(shard.Master(i));
    results["model"].push_back(shard.Model(i));
  }
  absl::PrintF(R"({"simd":"%s","results":%s,"bandwidth":%s})", std::string(kernels::SimdTarget()),
               ToJson(results), ToJson(bandwidth));
  return 0;
}

}  // namespace
}  // namespace zerod::benchmarks

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  return zerod::benchmarks::Run();
}
