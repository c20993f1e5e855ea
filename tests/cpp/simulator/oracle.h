// The simulator's job, and what its state must be after each step.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "tests/cpp/simulator/model.h"

namespace zerod::test::sim {

inline constexpr uint32_t kMicroBatches = 3;
inline constexpr const char* kMomentum = "momentum_buffer";

using Values = std::array<float, kChunkElements>;

// SGD with momentum, in one process. Every factor is a power of two, so only the additions round.
// With `rounds` their order shows in the result; without, gradients are small integers.
class Oracle {
 public:
  struct State {
    std::array<Values, kChunks> weights{};
    std::array<Values, kChunks> momentum{};
    std::array<uint64_t, kTrainableTensors> update_counts{};
  };

  explicit Oracle(bool rounds) : rounds_(rounds), states_(1) {
    for (uint32_t chunk = 0; chunk < kChunks; ++chunk) {
      states_[0].weights[chunk] = {1.0F + chunk, -2.0F - chunk};
    }
  }

  static void FillIn(v1::Hyperparameters::Sgd& sgd) {
    sgd.set_lr(0.25);
    sgd.set_momentum(0.5);
    sgd.set_dampening(0.5);
  }

  // In all of these, `step` counts the steps before the one that is meant.
  static float WeightOf(uint32_t micro_batch) { return micro_batch == 1 ? 2 : 1; }
  static bool Overflows(uint64_t step) { return step % 7 == 4; }
  static bool Uses(uint64_t step, uint32_t micro_batch, uint32_t chunk) {
    if (chunk >= kTrainableChunks) return false;
    return TensorOf(chunk) == 0 || (step % 4 != 0 && (step + micro_batch) % 3 != 0);
  }
  // Every member has its own value of the buffer. A step takes that of the lowest, which has the
  // first seat; if that one pushes none, the buffer stays as it was.
  static bool PushesBuffer(uint64_t step, uint32_t seat) { return (step + seat) % 3 != 2; }
  static Values Buffer(uint64_t step, uint32_t seat) {
    return {static_cast<float>(step), static_cast<float>(seat)};
  }

  Values Gradient(uint64_t step, uint32_t micro_batch, uint32_t chunk) const {
    Values values;
    for (uint32_t i = 0; i < kChunkElements; ++i) {
      const uint64_t mix = step * 37 + uint64_t{micro_batch} * 11 + uint64_t{chunk} * 5 + i;
      const auto number = static_cast<float>(1 + mix % 61);
      values[i] = rounds_ ? 100 / number : number;
    }
    if (Overflows(step) && micro_batch == 1 && chunk == 2) {
      values[0] = std::numeric_limits<float>::infinity();
    }
    return values;
  }

  const State& After(uint64_t steps) {
    while (states_.size() <= steps) states_.push_back(Step(states_.size() - 1, states_.back()));
    return states_[steps];
  }

 private:
  State Step(uint64_t step, State state) const {
    if (PushesBuffer(step, 0)) state.weights[kBufferChunk] = Buffer(step, 0);
    if (Overflows(step)) return state;
    for (uint32_t chunk = 0; chunk < kTrainableChunks; ++chunk) {
      Values sum{};
      bool is_used = false;
      for (uint32_t micro_batch = 0; micro_batch < kMicroBatches; ++micro_batch) {
        if (!Uses(step, micro_batch, chunk)) continue;
        is_used = true;
        const Values gradient = Gradient(step, micro_batch, chunk);
        for (uint32_t i = 0; i < kChunkElements; ++i) sum[i] += WeightOf(micro_batch) * gradient[i];
      }
      if (!is_used) continue;
      uint64_t& count = state.update_counts[TensorOf(chunk)];
      if (chunk == kFirstChunk[TensorOf(chunk)]) ++count;
      for (uint32_t i = 0; i < kChunkElements; ++i) {
        float& momentum = state.momentum[chunk][i];
        momentum = count == 1 ? sum[i] / 4 : momentum / 2 + sum[i] / 8;
        state.weights[chunk][i] -= momentum / 4;
      }
    }
    return state;
  }

  const bool rounds_;
  std::vector<State> states_;
};

}  // namespace zerod::test::sim
