// Optimizer rules and their hyperparameters. The math is that of torch.optim.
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

// One parameter group's values for one step.
using Hyperparameters = std::variant<Adam, Sgd>;

}  // namespace zerod
