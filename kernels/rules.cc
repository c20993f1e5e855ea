#include "kernels/rules.h"

#include <cmath>

namespace zerod::kernels {
namespace {

float Round(double value) { return static_cast<float>(value); }

GradientTerms PrepareGradient(float sum_factor, bool maximize, double l2_decay) {
  return {.sum_factor = maximize ? -sum_factor : sum_factor, .l2_decay = Round(l2_decay)};
}

Rule Prepare(const Adam& adam, float sum_factor, int64_t update_count) {
  const auto correction = [&](double beta) {
    return adam.bias_correction ? 1 - std::pow(beta, static_cast<double>(update_count)) : 1;
  };
  const bool decoupled = adam.decoupled_weight_decay;
  return AdamRule{
      .gradient = PrepareGradient(sum_factor, adam.maximize, decoupled ? 0 : adam.weight_decay),
      .weight_factor = Round(decoupled ? 1 - adam.lr * adam.weight_decay : 1),
      .beta1 = Round(adam.beta1),
      .one_minus_beta1 = Round(1 - adam.beta1),
      .beta2 = Round(adam.beta2),
      .one_minus_beta2 = Round(1 - adam.beta2),
      .root_correction = Round(1 / std::sqrt(correction(adam.beta2))),
      .eps = Round(adam.eps),
      .step_size = Round(adam.lr / correction(adam.beta1)),
  };
}

Rule Prepare(const Sgd& sgd, float sum_factor, int64_t update_count) {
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

}  // namespace

Rule PrepareRule(const Hyperparameters& hyperparameters, float sum_factor, int64_t update_count) {
  return std::visit([&](const auto& values) { return Prepare(values, sum_factor, update_count); },
                    hyperparameters);
}

}  // namespace zerod::kernels
