// The coefficients of one update, prepared on the host. Their math is in rules-inl.h.
//
// A new rule is a struct here, listed in `Rule`; a `Prepare` in rules.cc; and an `Apply` in
// rules-inl.h. Every backend then runs it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <variant>

#include "zerod/optimizer.h"

namespace zerod::kernels {

// How a sum becomes the gradient that a rule sees.
struct GradientTerms {
  float sum_factor;  // negated to maximize
  float l2_decay;
};

struct ExponentialAverage {
  float beta;
  float one_minus_beta;
};

struct AdamRule {
  static constexpr size_t kSlots = 2;  // exp_avg, exp_avg_sq
  GradientTerms gradient;
  float weight_factor;  // decoupled decay
  ExponentialAverage exp_avg;
  ExponentialAverage exp_avg_sq;
  float root_correction;  // 1 / sqrt(1 - beta2^t)
  float eps;
  float step_size;  // lr / (1 - beta1^t)
};

struct SgdRule {
  static constexpr size_t kSlots = 0;
  GradientTerms gradient;
  float lr;
};

struct MomentumRule {
  static constexpr size_t kSlots = 1;  // momentum_buffer
  GradientTerms gradient;
  float lr;
  float momentum;
  float one_minus_dampening;
  bool first_update;
  bool nesterov;
};

struct LionRule {
  static constexpr size_t kSlots = 1;  // exp_avg
  float sum_factor;
  float weight_factor;
  ExponentialAverage direction;
  ExponentialAverage exp_avg;
  float lr;
};

struct AdagradRule {
  static constexpr size_t kSlots = 1;  // sum
  GradientTerms gradient;
  float start;  // added to the slot; 0 after the first update
  float eps;
  float step_size;  // the decayed lr
};

struct LambRule {
  static constexpr size_t kSlots = 2;  // exp_avg, exp_avg_sq
  float sum_factor;
  ExponentialAverage exp_avg;
  ExponentialAverage exp_avg_sq;
  float eps;
  float weight_decay;
  float step_size;  // lr * sqrt(1 - beta2^t) / (1 - beta1^t)
};

using Rule = std::variant<AdamRule, SgdRule, MomentumRule, LionRule, AdagradRule, LambRule>;

// Returns the rule for one tensor. Only LAMB has trust ratios.
template <typename R>
constexpr R WithTrustRatio(R rule, float trust_ratio) {
  if constexpr (std::is_same_v<R, LambRule>) rule.step_size *= trust_ratio;
  return rule;
}

// Works in double and rounds each coefficient once. `update_count` starts at 1.
Rule PrepareRule(const Hyperparameters& hyperparameters, float sum_factor, int64_t update_count);

}  // namespace zerod::kernels
