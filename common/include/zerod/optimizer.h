// Optimizer rules and their hyperparameters. Where torch.optim has the rule, the math is its.
#pragma once

#include <variant>

namespace zerod {

// Adam, or AdamW with `decoupled_weight_decay`. Slots: exp_avg, exp_avg_sq.
struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_weight_decay = true;
  bool bias_correction = true;
  bool maximize = false;
};

// Slot: momentum_buffer, which a job that never uses momentum may go without.
struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
};

// A weight moves by lr against the sign of beta1 * exp_avg + (1 - beta1) * gradient, and not at all
// where that is zero. exp_avg then follows the gradient by beta2. The decay is decoupled.
// Slot: exp_avg.
struct Lion {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double weight_decay = 0;
};

// Slot: sum.
struct Adagrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double eps = 1e-10;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  bool maximize = false;
};

// With Adam's moments, the direction is exp_avg / (sqrt(exp_avg_sq) + eps) + weight_decay * weight.
// A tensor moves along it by lr, times Adam's bias correction, times its trust ratio: the norm of
// its weights over that of its direction, within the bounds, or 1 if either is zero.
// Slots: exp_avg, exp_avg_sq.
struct Lamb {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  double min_trust = 0.01;
  double max_trust = 10;
  bool bias_correction = true;
};

// One parameter group's values for one step.
using Hyperparameters = std::variant<Adam, Sgd, Lion, Adagrad, Lamb>;

}  // namespace zerod
