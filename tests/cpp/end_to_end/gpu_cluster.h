// Real daemons and trainers on the doubles of GPUs, and a job that has one of everything.
#pragma once

#include <cstring>
#include <optional>

#include "common/gpu/await.h"
#include "tests/cpp/end_to_end/local_cluster.h"
#include "tests/cpp/gpu/fake_machine.h"

namespace zerod::test {

using Bytes = std::vector<std::byte>;

inline constexpr uint64_t kMiB = uint64_t{1} << 20;

// About 13 MiB of state. "wide" has three chunks, and "half" two.
inline JobSpec MixedJob(RuleSpec rule = {}) {
  return {.tensors = {{"wide", {5, 110'000}},
                      {.name = "bias", .shape = {77}, .group = 1},
                      {"half", {270'001}, DType::kBFloat16},
                      {"quarter", {33, 5}, DType::kFloat16},
                      {"frozen", {1000}, DType::kFloat32, TensorKind::kFrozen},
                      {"running", {40}, DType::kFloat32, TensorKind::kBuffer},
                      {"empty", {0}}},
          .rule = std::move(rule),
          .groups = 2};
}

// Multiples of 1/64, so that their sums are exact in any order.
inline Tensors Pattern(const JobSpec& spec, int seed) {
  Tensors tensors = Filled(spec, 0);
  for (Floats& values : tensors) {
    float* const start = values.data();
    for (size_t i = 0, count = values.size(); i < count; ++i) {
      start[i] = static_cast<float>((i * 7 + seed * size_t{31}) % 251) / 64 - 2;
    }
  }
  return tensors;
}

inline Commit MixedCommit() {
  return {.groups = {Adam{.lr = 0.1, .weight_decay = 0.1}, Adam{.lr = 0.02}}, .max_norm = 100};
}

// A trainer whose weights and gradients are on the first GPU of `process`, or else in main memory.
// Like a real one, it never waits for its own stream before it calls the client.
class Learner {
 public:
  Learner(TrainerOptions options, JobSpec job, FakeProcess* process = nullptr)
      : spec_(std::move(job)) {
    if (process != nullptr) {
      gpu_ = Must(process->Gpus()).front();
      stream_ = gpu_->Borrow(nullptr);
      options.device = Must(CudaDevice({0, process}));
    }
    client_.emplace(options, spec_, Pattern(spec_, 0));
    FetchWeights();
  }

  ~Learner() {
    client_.reset();
    if (stream_) gpu::Await(*stream_).IgnoreError();
  }

  Trainer* operator->() const { return client_->trainer.get(); }
  const JobSpec& spec() const { return spec_; }

  // Two micro-batches. The second has "bias" twice in one frame, and two boxes of "wide".
  absl::Status Backward(int seed) {
    for (uint32_t micro_batch = 0; micro_batch < 2; ++micro_batch) {
      const Tensors gradients = Pattern(spec_, seed + static_cast<int>(micro_batch));
      std::vector<ConstView> views;
      for (uint32_t id = gradients.size(); id-- > 0;) {
        const bool is_left_out = seed % 3 == 2 && spec_.tensors[id].name == "quarter";
        if (spec_.tensors[id].kind == TensorKind::kFrozen || is_left_out) continue;
        views.push_back(Compute(id, gradients[id]));
      }
      if (micro_batch == 1) {
        views.pop_back();
        views.push_back(Compute(1, gradients[1]));
        for (const Box& box : {Box{{1, 3}, {3, 1001}}, Box{{2, 500}, {1, 900}}}) {
          views.push_back(Compute(0, Floats(box.extent[0] * box.extent[1], 0.5)));
          views.back().box = box;
        }
      }
      ZEROD_RETURN_IF_ERROR((*this)->StartPush(views, {.first_micro_batch = micro_batch}));
    }
    return (*this)->Flush();
  }

  Decision Finish() {
    Decision decision = client_->Finish(2, commit);
    gradients_.clear();
    FetchWeights();
    return decision;
  }

  Decision Step(int seed) {
    Must(Backward(seed));
    return Finish();
  }

  void Amend(const JobSpec& spec, const std::vector<int32_t>& sources) {
    Must((*this)->Amend(spec_ = spec, sources));
    client_->shapes = Filled(spec, -1);
    const Tensors values = Pattern(spec, 0);
    Must((*this)->Write((*this)->admission().unwritten, [&](uint32_t id) {
      return (*this)->Put(Compute(id, values[id]), "master");
    }));
    weights_.clear();
    FetchWeights();
  }

  void FetchWeights() {
    std::vector<View> views;
    for (uint32_t id = 0; id < spec_.tensors.size(); ++id) {
      const DType dtype = spec_.tensors[id].dtype;
      if (id == weights_.size())
        weights_.push_back(Make(client_->shapes[id].size() * SizeBytes(dtype)));
      views.push_back({id, dtype, weights_[id].bytes(), {}, {}, gpu_ != nullptr});
    }
    Must((*this)->Fetch(views));
  }

  std::vector<Bytes> Weights() {
    for (Array& array : weights_) {
      if (gpu_ == nullptr || array.host.empty()) continue;
      Must(stream_->Copy(array.host.data(), array.device.get(), array.host.size()));
    }
    if (gpu_ != nullptr) Must(gpu::Await(*stream_));
    std::vector<Bytes> copies;
    copies.reserve(weights_.size());
    for (const Array& array : weights_) copies.push_back(array.host);
    return copies;
  }

  Tensors Masters() const { return client_->Fetch("master"); }

  // Queues a change of one byte.
  void Spoil(uint32_t id, size_t offset) {
    static const std::byte kStrange{0x5A};
    Must(stream_->Copy(weights_[id].device.get() + offset, &kStrange, 1));
  }

  std::vector<uint32_t> Edited() {
    std::vector<ConstView> views;
    views.reserve(weights_.size());
    for (uint32_t id = 0; id < weights_.size(); ++id) {
      views.push_back({id, spec_.tensors[id].dtype, weights_[id].bytes(), {}, {}, gpu_ != nullptr});
    }
    return Must((*this)->Edited(views));
  }

  // Queues the work that leaves these values on the GPU.
  ConstView Compute(uint32_t id, const Floats& values) {
    Array& array = gradients_.emplace_back(Make(values.size() * sizeof(float)));
    if (!values.empty()) {
      std::memcpy(array.host.data(), values.data(), array.host.size());
      if (gpu_ != nullptr)
        Must(stream_->Copy(array.device.get(), array.host.data(), array.host.size()));
    }
    return {id, DType::kFloat32, array.bytes(), {}, {}, gpu_ != nullptr};
  }

  Commit commit = MixedCommit();

 private:
  struct Array {
    std::span<std::byte> bytes() { return {device ? device.get() : host.data(), host.size()}; }

    Bytes host;
    gpu::Memory device;
  };

  Array Make(size_t bytes) {
    return {Bytes(bytes), gpu_ != nullptr ? Must(gpu_->Allocate(bytes + 1)) : nullptr};
  }

  JobSpec spec_;
  gpu::Gpu* gpu_ = nullptr;
  std::unique_ptr<gpu::Stream> stream_;
  std::vector<Array> weights_;
  std::vector<Array> gradients_;
  std::optional<Client> client_;
};

// What training has led to. GoogleTest is not to print it.
struct Result {
  bool operator==(const Result& other) const {
    const auto same = [](const auto& a, const auto& b) {
      return std::ranges::equal(a, b, [](const auto& x, const auto& y) {
        return x.size() == y.size() &&
               (x.empty() || std::memcmp(x.data(), y.data(), x.size() * sizeof(x[0])) == 0);
      });
    };
    return norms == other.norms && same(masters, other.masters) && same(weights, other.weights);
  }

  std::vector<double> norms;
  Tensors masters;
  std::vector<Bytes> weights;
};

inline Result Train(Learner& learner, int first_step, int steps, int rank = 0) {
  Result result;
  for (int step = first_step; step < first_step + steps; ++step) {
    result.norms.push_back(learner.Step(step + 30 * rank).grad_norm);
  }
  result.masters = learner.Masters();
  result.weights = learner.Weights();
  return result;
}

inline Result ThreeSteps(Learner& learner) { return Train(learner, 0, 3); }

// The same on the cpu tier, from main memory.
inline Result OnCpuTier(const std::function<Result(Learner&)>& run) {
  const LocalCluster cluster(1);
  Learner learner(cluster.Options(Transport::kShm), MixedJob());
  return run(learner);
}

// Fails on any misuse of a GPU or of NCCL, and on memory that is left on one.
class GpuFixture : public testing::Test {
 protected:
  static constexpr int kGpus = 4;
  static constexpr uint64_t kGpuBytes = 1024 * kMiB;

  void TearDown() override {
    EXPECT_EQ(machine_.violations(), std::vector<std::string>());
    EXPECT_EQ(machine_.counters().overlapping_nccl_operations, 0);
    for (int gpu = 0; gpu < kGpus; ++gpu) EXPECT_EQ(machine_.used_bytes(gpu), 0U);
  }

  // A daemon with all the GPUs that its process sees.
  static server::DaemonOptions DaemonOn(FakeProcess& process, uint64_t budget_bytes = 512 * kMiB) {
    server::DaemonOptions options{.memory_bytes = 256 * kMiB,
                                  .gpus = {.budget_bytes = {budget_bytes}, .runtime = &process}};
    for (const gpu::Gpu* gpu : Must(process.Gpus()))
      options.gpus.devices.push_back(gpu->identity().uuid);
    return options;
  }

  static TrainerOptions OnGpuTier(TrainerOptions options) {
    options.tier = Tier::kGpu;
    return options;
  }

  FakeProcess& On(std::vector<int> gpus) { return machine_.NewProcess({std::move(gpus)}); }

  FakeMachine machine_{kGpus, kGpuBytes};
};

}  // namespace zerod::test
