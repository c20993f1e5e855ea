#include "kernels/rules.h"

#include <cmath>

namespace zerod::kernels {
namespace {

float Round(double value) { return static_cast<float>(value); }

GradientTerms PrepareGradient(float sum_factor, bool maximize, double l2_decay) {
  return {.sum_factor = maximize ? -sum_factor : sum_factor, .l2_decay = Round(l2_decay)};
}

ExponentialAverage PrepareAverage(double beta) { return {Round(beta), Round(1 - beta)}; }

double Correction(bool is_wanted, double beta, int64_t update_count) {
  return is_wanted ? 1 - std::pow(beta, static_cast<double>(update_count)) : 1;
}

Rule Prepare(const Adam& adam, float sum_factor, int64_t update_count) {
  const double first = Correction(adam.bias_correction, adam.beta1, update_count);
  const double second = Correction(adam.bias_correction, adam.beta2, update_count);
  const bool decoupled = adam.decoupled_weight_decay;
  return AdamRule{
      .gradient = PrepareGradient(sum_factor, adam.maximize, decoupled ? 0 : adam.weight_decay),
      .weight_factor = Round(decoupled ? 1 - adam.lr * adam.weight_decay : 1),
      .exp_avg = PrepareAverage(adam.beta1),
      .exp_avg_sq = PrepareAverage(adam.beta2),
      .root_correction = Round(1 / std::sqrt(second)),
      .eps = Round(adam.eps),
      .step_size = Round(adam.lr / first),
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

Rule Prepare(const Lion& lion, float sum_factor, int64_t /*update_count*/) {
  return LionRule{
      .sum_factor = sum_factor,
      .weight_factor = Round(1 - lion.lr * lion.weight_decay),
      .direction = PrepareAverage(lion.beta1),
      .exp_avg = PrepareAverage(lion.beta2),
      .lr = Round(lion.lr),
  };
}

Rule Prepare(const Adagrad& adagrad, float sum_factor, int64_t update_count) {
  return AdagradRule{
      .gradient = PrepareGradient(sum_factor, adagrad.maximize, adagrad.weight_decay),
      .start = Round(update_count == 1 ? adagrad.initial_accumulator_value : 0),
      .eps = Round(adagrad.eps),
      .step_size =
          Round(adagrad.lr / (1 + static_cast<double>(update_count - 1) * adagrad.lr_decay)),
  };
}

Rule Prepare(const Lamb& lamb, float sum_factor, int64_t update_count) {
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

}  // namespace

Rule PrepareRule(const Hyperparameters& hyperparameters, float sum_factor, int64_t update_count) {
  return std::visit([&](const auto& values) { return Prepare(values, sum_factor, update_count); },
                    hyperparameters);
}

}  // namespace zerod::kernels
