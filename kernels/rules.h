// The coefficients of one update, prepared on the host. Their math is in rules-inl.h.
//
// A new rule is a struct here, listed in `Rule`; a `Prepare` in rules.cc; and an `Apply` in
// rules-inl.h. Every backend then runs it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "zerod/optimizer.h"

namespace zerod::kernels {

// How a sum becomes the gradient that a rule sees.
struct GradientTerms {
  float sum_factor;  // negated to maximize
  float l2_decay;
};

struct AdamRule {
  static constexpr size_t kSlots = 2;  // exp_avg, exp_avg_sq
  GradientTerms gradient;
  float weight_factor;  // decoupled decay
  float beta1;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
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

using Rule = std::variant<AdamRule, SgdRule, MomentumRule>;

// Works in double and rounds each coefficient once. `update_count` starts at 1.
Rule PrepareRule(const Hyperparameters& hyperparameters, float sum_factor, int64_t update_count);

}  // namespace zerod::kernels
