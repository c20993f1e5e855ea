// The coefficients of one update, prepared on the host. Their math is in rules-inl.h.
//
// A rule has a struct here, which `Rule` lists; a `Prepare` here; and an `Apply` in rules-inl.h.
// Every backend then runs it.
#pragma once

#include <cmath>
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

struct AmsGradRule {
  static constexpr size_t kSlots = 3;  // exp_avg, exp_avg_sq, max_exp_avg_sq
  AdamRule adam;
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

template <bool kHasMomentum, bool kIsCentered>
struct RmsPropRule {
  // square_avg, and then momentum_buffer and grad_avg as far as they are used
  static constexpr size_t kSlots = size_t{1} + kHasMomentum + kIsCentered;
  GradientTerms gradient;
  ExponentialAverage average;
  float eps;
  float momentum;
  float lr;
};

struct AssignRule : Assign {
  static constexpr size_t kSlots = 0;
};

using Rule = std::variant<AdamRule, SgdRule, MomentumRule, LionRule, AdagradRule, LambRule,
                          AmsGradRule, RmsPropRule<false, false>, RmsPropRule<false, true>,
                          RmsPropRule<true, false>, RmsPropRule<true, true>, AssignRule>;

// Returns the rule for one tensor. Only LAMB has trust ratios.
template <typename R>
constexpr R WithTrustRatio(R rule, float trust_ratio) {
  if constexpr (std::is_same_v<R, LambRule>) rule.step_size *= trust_ratio;
  return rule;
}

inline Rule WithTrustRatio(const Rule& rule, float trust_ratio) {
  return std::visit([&](auto own) -> Rule { return WithTrustRatio(own, trust_ratio); }, rule);
}

inline size_t SlotsOf(const Rule& rule) {
  return std::visit([]<typename R>(const R&) { return R::kSlots; }, rule);
}

// Each Prepare works in double, and rounds each coefficient once.

inline float Round(double value) { return static_cast<float>(value); }

inline GradientTerms PrepareGradient(float sum_factor, bool maximize, double l2_decay) {
  return {.sum_factor = maximize ? -sum_factor : sum_factor, .l2_decay = Round(l2_decay)};
}

inline ExponentialAverage PrepareAverage(double beta) { return {Round(beta), Round(1 - beta)}; }

inline double Correction(bool is_wanted, double beta, int64_t update_count) {
  return is_wanted ? 1 - std::pow(beta, static_cast<double>(update_count)) : 1;
}

inline AdamRule Prepare(const Adam& adam, float sum_factor, int64_t update_count) {
  const double first = Correction(adam.bias_correction, adam.beta1, update_count);
  const double second = Correction(adam.bias_correction, adam.beta2, update_count);
  const bool decoupled = adam.decoupled_weight_decay;
  return {
      .gradient = PrepareGradient(sum_factor, adam.maximize, decoupled ? 0 : adam.weight_decay),
      .weight_factor = Round(decoupled ? 1 - adam.lr * adam.weight_decay : 1),
      .exp_avg = PrepareAverage(adam.beta1),
      .exp_avg_sq = PrepareAverage(adam.beta2),
      .root_correction = Round(1 / std::sqrt(second)),
      .eps = Round(adam.eps),
      .step_size = Round(adam.lr / first),
  };
}

inline Rule Prepare(const AmsGrad& amsgrad, float sum_factor, int64_t update_count) {
  return AmsGradRule{Prepare(static_cast<const Adam&>(amsgrad), sum_factor, update_count)};
}

inline Rule Prepare(const Sgd& sgd, float sum_factor, int64_t update_count) {
  const GradientTerms gradient = PrepareGradient(sum_factor, sgd.maximize, sgd.weight_decay);
  if (sgd.momentum == 0) return SgdRule{.gradient = gradient, .lr = Round(sgd.lr)};
  return MomentumRule{
      .gradient = gradient,
      .lr = Round(sgd.lr),
      .momentum = Round(sgd.momentum),
      .one_minus_dampening = Round(1 - sgd.dampening),
      .first_update = update_count == 1,
      .nesterov = sgd.nesterov,
  };
}

inline Rule Prepare(const Lion& lion, float sum_factor, int64_t /*update_count*/) {
  return LionRule{
      .sum_factor = sum_factor,
      .weight_factor = Round(1 - lion.lr * lion.weight_decay),
      .direction = PrepareAverage(lion.beta1),
      .exp_avg = PrepareAverage(lion.beta2),
      .lr = Round(lion.lr),
  };
}

inline Rule Prepare(const Adagrad& adagrad, float sum_factor, int64_t update_count) {
  return AdagradRule{
      .gradient = PrepareGradient(sum_factor, adagrad.maximize, adagrad.weight_decay),
      .start = Round(update_count == 1 ? adagrad.initial_accumulator_value : 0),
      .eps = Round(adagrad.eps),
      .step_size =
          Round(adagrad.lr / (1 + static_cast<double>(update_count - 1) * adagrad.lr_decay)),
  };
}

inline Rule Prepare(const Lamb& lamb, float sum_factor, int64_t update_count) {
  const double first = Correction(lamb.bias_correction, lamb.beta1, update_count);
  const double second = Correction(lamb.bias_correction, lamb.beta2, update_count);
  return LambRule{
      .sum_factor = sum_factor,
      .exp_avg = PrepareAverage(lamb.beta1),
      .exp_avg_sq = PrepareAverage(lamb.beta2),
      .eps = Round(lamb.eps),
      .weight_decay = Round(lamb.weight_decay),
      .step_size = Round(lamb.lr * std::sqrt(second) / first),
  };
}

inline Rule Prepare(const RmsProp& rmsprop, float sum_factor, int64_t /*update_count*/) {
  const auto fill = [&]<typename R>(R /*empty*/) -> Rule {
    return R{
        .gradient = PrepareGradient(sum_factor, rmsprop.maximize, rmsprop.weight_decay),
        .average = PrepareAverage(rmsprop.alpha),
        .eps = Round(rmsprop.eps),
        .momentum = Round(rmsprop.momentum),
        .lr = Round(rmsprop.lr),
    };
  };
  if (rmsprop.momentum == 0) {
    return rmsprop.centered ? fill(RmsPropRule<false, true>()) : fill(RmsPropRule<false, false>());
  }
  return rmsprop.centered ? fill(RmsPropRule<true, true>()) : fill(RmsPropRule<true, false>());
}

inline Rule Prepare(const Assign& assign, float /*sum_factor*/, int64_t /*update_count*/) {
  return AssignRule{assign};
}

// Calls the rule's Prepare, always compiled in the same way. `update_count` starts at 1.
Rule PrepareRule(const Hyperparameters& hyperparameters, float sum_factor, int64_t update_count);

}  // namespace zerod::kernels
