// Optimizer rules and their hyperparameters. Where torch.optim has the rule, the math is its.
#pragma once

#include <cstddef>
#include <limits>
#include <string_view>
#include <variant>
#include <vector>

namespace zerod {

// The most slots that any rule has.
inline constexpr size_t kMaxSlots = 3;

// All that zerod knows about a rule besides its math. Each rule's struct has a `Describe`.
struct RuleDescription {
  struct Hyperparameter {
    std::string_view name;
    std::variant<double*, bool*> value;
    // A number must be at least 0, and below this. The kernels compute in float32.
    double below = std::numeric_limits<float>::max();
  };
  struct Slot {
    std::string_view name;
    // If set, only values in which this hyperparameter is neither 0 nor false use the slot, and a
    // group that never has such values may go without it.
    std::string_view needed_by = {};
    // A group that has this slot keeps all its state exactly, whatever the job's precision.
    bool must_be_exact = false;
  };

  std::string_view name;
  std::vector<Hyperparameter> hyperparameters;
  std::vector<Slot> slots;
  // Whether the update depends on norms of whole tensors, which take a pass of their own.
  bool needs_tensor_norms = false;
  // Whether a trainer must replace each sum with the new master before the step.
  bool takes_results = false;
};

// Adam, or AdamW with `decoupled_weight_decay`.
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

inline RuleDescription Describe(Adam& adam) {
  return {"adam",
          {{"lr", &adam.lr},
           {"beta1", &adam.beta1, 1},
           {"beta2", &adam.beta2, 1},
           {"eps", &adam.eps},
           {"weight_decay", &adam.weight_decay},
           {"decoupled_weight_decay", &adam.decoupled_weight_decay},
           {"bias_correction", &adam.bias_correction},
           {"maximize", &adam.maximize}},
          {{"exp_avg"}, {"exp_avg_sq"}}};
}

// Adam that divides by the largest exp_avg_sq that each element has had.
struct AmsGrad : Adam {};

inline RuleDescription Describe(AmsGrad& amsgrad) {
  RuleDescription rule = Describe(static_cast<Adam&>(amsgrad));
  rule.name = "amsgrad";
  rule.slots.push_back({"max_exp_avg_sq"});
  return rule;
}

struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
};

inline RuleDescription Describe(Sgd& sgd) {
  return {"sgd",
          {{"lr", &sgd.lr},
           {"momentum", &sgd.momentum},
           {"dampening", &sgd.dampening},
           {"weight_decay", &sgd.weight_decay},
           {"nesterov", &sgd.nesterov},
           {"maximize", &sgd.maximize}},
          {{"momentum_buffer", "momentum"}}};
}

// A weight moves by lr against the sign of beta1 * exp_avg + (1 - beta1) * gradient, and not at all
// where that is zero. exp_avg then follows the gradient by beta2. The decay is decoupled.
struct Lion {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double weight_decay = 0;
};

inline RuleDescription Describe(Lion& lion) {
  return {"lion",
          {{"lr", &lion.lr},
           {"beta1", &lion.beta1, 1},
           {"beta2", &lion.beta2, 1},
           {"weight_decay", &lion.weight_decay}},
          {{"exp_avg"}}};
}

struct Adagrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double eps = 1e-10;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  bool maximize = false;
};

inline RuleDescription Describe(Adagrad& adagrad) {
  return {"adagrad",
          {{"lr", &adagrad.lr},
           {"lr_decay", &adagrad.lr_decay},
           {"eps", &adagrad.eps},
           {"weight_decay", &adagrad.weight_decay},
           {"initial_accumulator_value", &adagrad.initial_accumulator_value},
           {"maximize", &adagrad.maximize}},
          {{"sum"}}};
}

// With Adam's moments, the direction is exp_avg / (sqrt(exp_avg_sq) + eps) + weight_decay * weight.
// A tensor moves along it by lr, times Adam's bias correction, times its trust ratio: the norm of
// its weights over that of its direction, within the bounds, or 1 if either is zero.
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

inline RuleDescription Describe(Lamb& lamb) {
  return {"lamb",
          {{"lr", &lamb.lr},
           {"beta1", &lamb.beta1, 1},
           {"beta2", &lamb.beta2, 1},
           {"eps", &lamb.eps},
           {"weight_decay", &lamb.weight_decay},
           {"min_trust", &lamb.min_trust},
           {"max_trust", &lamb.max_trust},
           {"bias_correction", &lamb.bias_correction}},
          {{"exp_avg"}, {"exp_avg_sq"}},
          /*needs_tensor_norms=*/true};
}

// If rounding makes a centered variance negative, it counts as 0.
struct RmsProp {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  bool maximize = false;
};

inline RuleDescription Describe(RmsProp& rmsprop) {
  return {"rmsprop",
          {{"lr", &rmsprop.lr},
           {"alpha", &rmsprop.alpha, 1},
           {"eps", &rmsprop.eps},
           {"weight_decay", &rmsprop.weight_decay},
           {"momentum", &rmsprop.momentum},
           {"centered", &rmsprop.centered},
           {"maximize", &rmsprop.maximize}},
          // Rounding could cancel the difference of two averages, by which a centered step divides.
          {{"square_avg"}, {"momentum_buffer", "momentum"}, {"grad_avg", "centered", true}}};
}

// The master becomes the sum, for a tensor whose optimizer runs in a trainer and pushes its result.
struct Assign {
  // These are no hyperparameters: a daemon sets them to edit a sum with the same kernel.
  float factor = 1;
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
  // The daemons only check that the trainers agree on it.
  double lr = 0;
};

inline RuleDescription Describe(Assign& assign) {
  return {"assign", {{"lr", &assign.lr}}, {}, /*needs_tensor_norms=*/false, /*takes_results=*/true};
}

// One parameter group's values for one step.
using Hyperparameters = std::variant<Adam, Sgd, Lion, Adagrad, Lamb, AmsGrad, RmsProp, Assign>;

}  // namespace zerod
