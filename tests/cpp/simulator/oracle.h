// The simulator's job, and what its state must be after each step.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "tests/cpp/simulator/model.h"

namespace zerod::test::sim {

inline constexpr uint32_t kMicroBatches = 3;
inline constexpr const char* kMomentum = "momentum_buffer";

using Values = std::array<float, kChunkElements>;

// SGD with momentum, in one process. Every factor is a power of two, so only the additions round.
// With `rounds` their order shows in the result; without, gradients are small integers.
//
// If it `uses_gradients`, steps take turns to do these things:
//   1. The sums of tensor 0 are halved and clamped. Tensor 1 is cleared, and gets one chunk anew.
//   2. The sums of tensor 0 are replaced, and tensor 1 is ignored.
//   3. The sums of tensor 1 are kept.
//   4. Tensor 1 is updated with half of what was kept.
class Oracle {
 public:
  struct State {
    std::array<Values, kChunks> weights{};
    std::array<Values, kChunks> momentum{};
    std::array<uint64_t, kTrainableTensors> update_counts{};
  };

  enum class Use { kPlain, kRevises, kReplaces, kKeeps, kTakesKept };
  static constexpr float kHighestRevised = 40;

  Oracle(bool rounds, bool uses_gradients)
      : rounds_(rounds), uses_gradients_(uses_gradients), states_(1) {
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

  Use UseOf(uint64_t step) const {
    const bool edits = step % 4 == 1 || step % 4 == 2;
    if (!uses_gradients_ || step == 0 || (edits && Overflows(step))) return Use::kPlain;
    return static_cast<Use>(1 + (step - 1) % 4);
  }

  // Returns the step whose gradients make up the chunk's sum.
  uint64_t SourceOf(uint64_t step, uint32_t chunk) const {
    return UseOf(step) == Use::kTakesKept && TensorOf(chunk) == 1 ? step - 1 : step;
  }

  // Returns what is pushed to the chunk once the attempt has been reopened, if anything.
  std::optional<Values> LatePush(uint64_t step, uint32_t chunk) const {
    const bool is_pushed =
        UseOf(step) == Use::kRevises ? chunk == kFirstChunk[1] : TensorOf(chunk) == 0;
    return is_pushed ? std::optional(Gradient(step, kMicroBatches, chunk)) : std::nullopt;
  }

  // Returns a trainable chunk's sum, before or after the step has revised or replaced it.
  Values Sum(uint64_t step, uint32_t chunk, bool is_edited) const {
    Values sum{};
    const uint64_t source = SourceOf(step, chunk);
    for (uint32_t micro_batch = 0; micro_batch < kMicroBatches; ++micro_batch) {
      if (!Uses(source, micro_batch, chunk)) continue;
      const Values gradient = Gradient(source, micro_batch, chunk);
      for (uint32_t i = 0; i < kChunkElements; ++i) sum[i] += WeightOf(micro_batch) * gradient[i];
    }
    if (is_edited && UseOf(step) == Use::kReplaces) return LatePush(step, chunk).value_or(sum);
    if (!is_edited || UseOf(step) != Use::kRevises) return sum;
    if (TensorOf(chunk) == 1) return LatePush(step, chunk).value_or(Values{});
    for (float& value : sum) value = std::min(value / 2, kHighestRevised);
    return sum;
  }

  const State& After(uint64_t steps) {
    while (states_.size() <= steps) states_.push_back(Step(states_.size() - 1, states_.back()));
    return states_[steps];
  }

 private:
  State Step(uint64_t step, State state) const {
    if (PushesBuffer(step, 0)) state.weights[kBufferChunk] = Buffer(step, 0);
    if (Overflows(step)) return state;
    const Use use = UseOf(step);
    for (uint32_t chunk = 0; chunk < kTrainableChunks; ++chunk) {
      Values sum = Sum(step, chunk, /*is_edited=*/true);
      if (TensorOf(chunk) == 1) {
        if (use == Use::kReplaces || use == Use::kKeeps) continue;
        if (!Uses(SourceOf(step, chunk), 0, chunk) && !Uses(SourceOf(step, chunk), 1, chunk))
          continue;
        for (float& value : sum) value /= use == Use::kTakesKept ? 2 : 1;
      }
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
  const bool uses_gradients_;
  std::vector<State> states_;
};

}  // namespace zerod::test::sim
