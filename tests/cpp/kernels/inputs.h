// Inputs that the kernels' tests share.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/rules.h"
#include "zerod/dtype.h"
#include "zerod/optimizer.h"

namespace zerod::kernels {

inline constexpr std::array kHalfTypes{DType::kBFloat16, DType::kFloat16};
inline constexpr std::array kTrainableTypes{DType::kFloat32, DType::kBFloat16, DType::kFloat16};

inline uint32_t Bits(float value) { return std::bit_cast<uint32_t>(value); }

inline std::vector<float> Normal(size_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

inline std::vector<uint16_t> EveryHalf() {
  std::vector<uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  return patterns;
}

// Every sign, exponent and leading seven bits of significand, with endings that put it on, just
// under and just over each tie of bfloat16 and float16.
inline std::vector<float> RoundingCases() {
  std::vector<float> values;
  for (const uint32_t high : EveryHalf()) {
    for (uint32_t low = 0; low < 0x10000; low += 0x1000) {
      for (const uint32_t end : {0, 1, 0xFFF}) {
        values.push_back(std::bit_cast<float>(high << 16 | low | end));
      }
    }
  }
  return values;
}

// Every pair that a daemon uses, besides plain floats.
inline constexpr std::array<Encodings, 5> kEveryEncodings{
    {{Encoding::kRemainder16, Encoding::kFloat32},
     {Encoding::kRemainder16, Encoding::kBFloat16},
     {Encoding::kRemainder8, Encoding::kBlock8},
     {Encoding::kFloat32, Encoding::kBFloat16},
     {Encoding::kFloat32, Encoding::kBlock8}}};

// An encoded array in memory of its exact size, so that the sanitizers see any stray access.
struct StoredArray {
  StoredArray(Encoding how, size_t count)
      : encoding(how), codes(EncodedBytes(how, count)), weights(count) {}
  StoredArray(Encoding how, const std::vector<float>& values) : StoredArray(how, values.size()) {
    Encode(array(), 0, values.size(), values.data());
  }
  bool operator==(const StoredArray&) const = default;

  EncodedArray array() { return {encoding, codes.data(), weights.data(), weights.size()}; }
  std::vector<float> Values() {
    std::vector<float> values(weights.size());
    Decode(array(), 0, values.size(), values.data());
    return values;
  }

  Encoding encoding;
  std::vector<uint8_t> codes;
  std::vector<uint16_t> weights;
};

// Whether the rule takes the square root of that slot, which must then not be negative.
inline bool HasRootTaken(const Rule& rule, size_t slot) {
  return std::visit(
      [slot]<typename R>(const R&) {
        if (requires { &R::average; } || std::is_same_v<R, AdagradRule>) return slot == 0;
        return slot > 0;
      },
      rule);
}

// Together these take each branch of each rule.
inline std::vector<Hyperparameters> EveryRule() {
  return {
      Adam{},
      Adam{.lr = 0.02, .eps = 0.1, .weight_decay = 0.1},
      Adam{.lr = 0.02, .weight_decay = 0.1, .decoupled_weight_decay = false, .maximize = true},
      Adam{.beta1 = 0, .beta2 = 0.5, .bias_correction = false},
      AmsGrad{{.lr = 0.02, .beta2 = 0.5, .weight_decay = 0.1}},
      AmsGrad{
          {.beta2 = 0.5, .weight_decay = 0.1, .decoupled_weight_decay = false, .maximize = true}},
      Sgd{.lr = 0.1},
      Sgd{.lr = 0.1, .weight_decay = 0.1, .maximize = true},
      Sgd{.lr = 0.1, .momentum = 0.9, .dampening = 0.3, .weight_decay = 0.1},
      Sgd{.lr = 0.1, .momentum = 0.8, .nesterov = true, .maximize = true},
      Lion{.lr = 0.01, .beta2 = 0.99, .weight_decay = 0.1},
      Adagrad{.lr = 0.1},
      Adagrad{
          .lr_decay = 0.1, .weight_decay = 0.1, .initial_accumulator_value = 2, .maximize = true},
      Lamb{.lr = 0.02, .weight_decay = 0.1},
      Lamb{.eps = 0, .bias_correction = false},
      RmsProp{},
      RmsProp{.lr = 1e-3, .weight_decay = 0.1, .momentum = 0.5, .maximize = true},
      RmsProp{.alpha = 0.9, .centered = true},
      RmsProp{.lr = 1e-3, .alpha = 0.9, .eps = 0.1, .momentum = 0.5, .centered = true},
      Assign{},
      Assign{.factor = -0.75, .low = -0.5, .high = 1},
  };
}

}  // namespace zerod::kernels
