#include "common/rules.h"

#include <limits>

#include "common/status.h"
#include "common/text.h"

namespace zerod {
namespace {

// The kernels compute in float32.
constexpr double kLargest = std::numeric_limits<float>::max();

absl::Status CheckRange(const char* name, double value, double below = kLargest) {
  if (value >= 0 && value < below) return absl::OkStatus();
  return Invalid(name, " is ", value, "; it must be at least 0 and ",
                 below == kLargest ? "finite" : absl::StrCat("below ", below));
}

absl::Status Check(const v1::Hyperparameters::Adam& adam) {
  ZEROD_RETURN_IF_ERROR(CheckRange("lr", adam.lr()));
  ZEROD_RETURN_IF_ERROR(CheckRange("beta1", adam.beta1(), 1));
  ZEROD_RETURN_IF_ERROR(CheckRange("beta2", adam.beta2(), 1));
  ZEROD_RETURN_IF_ERROR(CheckRange("eps", adam.eps()));
  return CheckRange("weight_decay", adam.weight_decay());
}

absl::Status Check(const v1::Hyperparameters::Sgd& sgd, bool has_slot) {
  ZEROD_RETURN_IF_ERROR(CheckRange("lr", sgd.lr()));
  ZEROD_RETURN_IF_ERROR(CheckRange("momentum", sgd.momentum()));
  ZEROD_RETURN_IF_ERROR(CheckRange("dampening", sgd.dampening()));
  if (sgd.momentum() != 0 && !has_slot) {
    return Invalid("momentum is ", sgd.momentum(),
                   ", but the job was created without momentum and keeps no buffer for it");
  }
  return CheckRange("weight_decay", sgd.weight_decay());
}

}  // namespace

absl::Status CheckRule(const v1::Rule& rule) {
  ZEROD_RETURN_IF_ERROR(CheckName("the optimizer rule's name", rule.name()));
  const auto has_slots = [&](std::initializer_list<const char*> names) {
    return std::equal(rule.slots().begin(), rule.slots().end(), names.begin(), names.end());
  };
  if (rule.name() == "adam") {
    if (!has_slots({"exp_avg", "exp_avg_sq"})) {
      return Invalid("the slots of adam are exp_avg and exp_avg_sq");
    }
  } else if (rule.name() == "sgd") {
    if (!has_slots({"momentum_buffer"}) && !has_slots({})) {
      return Invalid("the only slot of sgd is momentum_buffer");
    }
  } else {
    return Invalid("there is no optimizer rule '", rule.name(), "'; there are adam and sgd");
  }
  if (rule.scope() != v1::Rule::SCOPE_ELEMENTWISE) return Invalid(rule.name(), " is elementwise");
  return absl::OkStatus();
}

absl::Status CheckHyperparameters(const v1::Rule& rule, const v1::Hyperparameters& values) {
  if (rule.name() == "adam" && values.has_adam()) return Check(values.adam());
  if (rule.name() == "sgd" && values.has_sgd()) return Check(values.sgd(), !rule.slots().empty());
  return Invalid("the hyperparameters are not those of the job's rule, ", rule.name());
}

v1::Hyperparameters ToProto(const Hyperparameters& values) {
  v1::Hyperparameters message;
  if (const auto* adam = std::get_if<Adam>(&values)) {
    v1::Hyperparameters::Adam& out = *message.mutable_adam();
    out.set_lr(adam->lr);
    out.set_beta1(adam->beta1);
    out.set_beta2(adam->beta2);
    out.set_eps(adam->eps);
    out.set_weight_decay(adam->weight_decay);
    out.set_decoupled_weight_decay(adam->decoupled_weight_decay);
    out.set_bias_correction(adam->bias_correction);
    out.set_maximize(adam->maximize);
  } else {
    const Sgd& sgd = std::get<Sgd>(values);
    v1::Hyperparameters::Sgd& out = *message.mutable_sgd();
    out.set_lr(sgd.lr);
    out.set_momentum(sgd.momentum);
    out.set_dampening(sgd.dampening);
    out.set_weight_decay(sgd.weight_decay);
    out.set_nesterov(sgd.nesterov);
    out.set_maximize(sgd.maximize);
  }
  return message;
}

Hyperparameters FromProto(const v1::Hyperparameters& values) {
  if (values.has_adam()) {
    const v1::Hyperparameters::Adam& adam = values.adam();
    return Adam{.lr = adam.lr(),
                .beta1 = adam.beta1(),
                .beta2 = adam.beta2(),
                .eps = adam.eps(),
                .weight_decay = adam.weight_decay(),
                .decoupled_weight_decay = adam.decoupled_weight_decay(),
                .bias_correction = adam.bias_correction(),
                .maximize = adam.maximize()};
  }
  const v1::Hyperparameters::Sgd& sgd = values.sgd();
  return Sgd{.lr = sgd.lr(),
             .momentum = sgd.momentum(),
             .dampening = sgd.dampening(),
             .weight_decay = sgd.weight_decay(),
             .nesterov = sgd.nesterov(),
             .maximize = sgd.maximize()};
}

}  // namespace zerod
