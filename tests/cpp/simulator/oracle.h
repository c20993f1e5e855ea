// The simulator's job, and what its state must be after each step.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "tests/cpp/specs.h"

namespace zerod::test::sim {

// Chunks are numbered through the job: t0 has four, and t1 two.
inline constexpr uint32_t kChunks = 6;
inline constexpr uint32_t kChunksOfFirst = 4;
inline constexpr uint32_t kChunkElements = 2;
inline constexpr uint32_t kMicroBatches = 3;
inline constexpr const char* kMomentum = "momentum_buffer";

using Values = std::array<float, kChunkElements>;

inline v1::JobSpec TinySpec() { return Spec({{{8}, kChunkElements}, {{4}, kChunkElements}}); }
inline uint32_t TensorOf(uint32_t chunk) { return chunk / kChunksOfFirst; }
inline uint32_t ChunkOf(const v1::Piece& piece) {
  return piece.tensor() * kChunksOfFirst + piece.chunk();
}

// SGD with momentum, in one process. Every factor is a power of two, so only the additions round.
// With `rounds` their order shows in the result; without, gradients are small integers.
class Oracle {
 public:
  struct State {
    std::array<Values, kChunks> weights{};
    std::array<Values, kChunks> momentum{};
    std::array<uint64_t, 2> update_counts{};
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
    return TensorOf(chunk) == 0 || (step % 4 != 0 && (step + micro_batch) % 3 != 0);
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
    if (Overflows(step)) return state;
    for (uint32_t chunk = 0; chunk < kChunks; ++chunk) {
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
      if (chunk % kChunksOfFirst == 0) ++count;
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
