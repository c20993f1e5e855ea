#include "common/rules.h"

#include <algorithm>
#include <array>
#include <limits>
#include <string_view>

#include "absl/strings/str_join.h"
#include "common/status.h"
#include "common/text.h"

namespace zerod {
namespace {

using Values = v1::Hyperparameters;

struct KnownRule {
  const char* name;
  const char* slots;
  Values::RuleCase values;
  v1::Rule::Scope scope = v1::Rule::SCOPE_ELEMENTWISE;
};

constexpr std::array kRules{
    KnownRule{"adam", "exp_avg and exp_avg_sq", Values::kAdam},
    KnownRule{"sgd", "momentum_buffer", Values::kSgd}, KnownRule{"lion", "exp_avg", Values::kLion},
    KnownRule{"adagrad", "sum", Values::kAdagrad},
    KnownRule{"lamb", "exp_avg and exp_avg_sq", Values::kLamb, v1::Rule::SCOPE_TENSOR_NORMS}};

const KnownRule* Find(std::string_view name) {
  const auto* const found = std::ranges::find(kRules, name, &KnownRule::name);
  return found == kRules.end() ? nullptr : found;
}

struct Range {
  // The kernels compute in float32.
  static constexpr double kLargest = std::numeric_limits<float>::max();

  const char* name;
  double value;
  double below = kLargest;
};

absl::Status CheckRanges(std::initializer_list<Range> ranges) {
  for (const auto& [name, value, below] : ranges) {
    if (value >= 0 && value < below) continue;
    return Invalid(name, " is ", value, "; it must be at least 0 and ",
                   below == Range::kLargest ? "finite" : absl::StrCat("below ", below));
  }
  return absl::OkStatus();
}

absl::Status Check(const Adam& adam) {
  return CheckRanges({{"beta1", adam.beta1, 1}, {"beta2", adam.beta2, 1}, {"eps", adam.eps}});
}

absl::Status Check(const Sgd& sgd) {
  return CheckRanges({{"momentum", sgd.momentum}, {"dampening", sgd.dampening}});
}

absl::Status Check(const Lion& lion) {
  return CheckRanges({{"beta1", lion.beta1, 1}, {"beta2", lion.beta2, 1}});
}

absl::Status Check(const Adagrad& adagrad) {
  return CheckRanges({{"lr_decay", adagrad.lr_decay},
                      {"eps", adagrad.eps},
                      {"initial_accumulator_value", adagrad.initial_accumulator_value}});
}

absl::Status Check(const Lamb& lamb) {
  if (lamb.min_trust > lamb.max_trust) {
    return Invalid("the trust ratio's bounds are ", lamb.min_trust, " and ", lamb.max_trust,
                   ", in the wrong order");
  }
  ZEROD_RETURN_IF_ERROR(Check(Adam{.beta1 = lamb.beta1, .beta2 = lamb.beta2, .eps = lamb.eps}));
  return CheckRanges({{"min_trust", lamb.min_trust}, {"max_trust", lamb.max_trust}});
}

// Fills in the fields that Adam and LAMB have in common.
template <typename Rule, typename Message>
void FillMoments(const Rule& rule, Message& out) {
  out.set_beta1(rule.beta1);
  out.set_beta2(rule.beta2);
  out.set_eps(rule.eps);
  out.set_bias_correction(rule.bias_correction);
}

// Each overload fills in its rule's own fields, and returns that rule's part of the message.

auto& Fill(const Adam& adam, Values& message) {
  auto& out = *message.mutable_adam();
  FillMoments(adam, out);
  out.set_decoupled_weight_decay(adam.decoupled_weight_decay);
  out.set_maximize(adam.maximize);
  return out;
}

auto& Fill(const Sgd& sgd, Values& message) {
  auto& out = *message.mutable_sgd();
  out.set_momentum(sgd.momentum);
  out.set_dampening(sgd.dampening);
  out.set_nesterov(sgd.nesterov);
  out.set_maximize(sgd.maximize);
  return out;
}

auto& Fill(const Lion& lion, Values& message) {
  auto& out = *message.mutable_lion();
  out.set_beta1(lion.beta1);
  out.set_beta2(lion.beta2);
  return out;
}

auto& Fill(const Adagrad& adagrad, Values& message) {
  auto& out = *message.mutable_adagrad();
  out.set_lr_decay(adagrad.lr_decay);
  out.set_eps(adagrad.eps);
  out.set_initial_accumulator_value(adagrad.initial_accumulator_value);
  out.set_maximize(adagrad.maximize);
  return out;
}

auto& Fill(const Lamb& lamb, Values& message) {
  auto& out = *message.mutable_lamb();
  FillMoments(lamb, out);
  out.set_min_trust(lamb.min_trust);
  out.set_max_trust(lamb.max_trust);
  return out;
}

}  // namespace

v1::Rule MakeRule(const std::string& name, std::span<const std::string> slots) {
  v1::Rule rule;
  rule.set_name(name);
  rule.mutable_slots()->Add(slots.begin(), slots.end());
  if (const KnownRule* const known = Find(name)) rule.set_scope(known->scope);
  return rule;
}

absl::Status CheckRule(const v1::Rule& rule) {
  ZEROD_RETURN_IF_ERROR(CheckName("the optimizer rule's name", rule.name()));
  const KnownRule* const known = Find(rule.name());
  if (known == nullptr) {
    return Invalid("there is no optimizer rule '", rule.name(),
                   "'; there are adam, sgd, lion, adagrad and lamb");
  }
  const bool goes_without = known->values == Values::kSgd && rule.slots().empty();
  const auto is_one_name = [](const std::string& slot) { return slot.find(' ') == slot.npos; };
  if (!goes_without && (absl::StrJoin(rule.slots(), " and ") != known->slots ||
                        !std::ranges::all_of(rule.slots(), is_one_name))) {
    return is_one_name(known->slots)
               ? Invalid("the only slot of ", known->name, " is ", known->slots)
               : Invalid("the slots of ", known->name, " are ", known->slots);
  }
  if (rule.scope() == known->scope) return absl::OkStatus();
  return Invalid(known->name, known->scope == v1::Rule::SCOPE_ELEMENTWISE ? " is elementwise"
                                                                          : " needs tensor norms");
}

absl::Status CheckHyperparameters(const v1::Rule& rule, const v1::Hyperparameters& values) {
  const KnownRule* const known = Find(rule.name());
  if (known == nullptr || known->values != values.rule_case()) {
    return Invalid("the hyperparameters are not those of the job's rule, ", rule.name());
  }
  ZEROD_RETURN_IF_ERROR(std::visit(
      [](const auto& own) {
        ZEROD_RETURN_IF_ERROR(CheckRanges({{"lr", own.lr}, {"weight_decay", own.weight_decay}}));
        return Check(own);
      },
      FromProto(values)));
  if (values.sgd().momentum() == 0 || !rule.slots().empty()) return absl::OkStatus();
  return Invalid("momentum is ", values.sgd().momentum(),
                 ", but the job was created without momentum and keeps no buffer for it");
}

v1::Hyperparameters ToProto(const Hyperparameters& values) {
  Values message;
  std::visit(
      [&](const auto& own) {
        auto& out = Fill(own, message);
        out.set_lr(own.lr);
        out.set_weight_decay(own.weight_decay);
      },
      values);
  return message;
}

Hyperparameters FromProto(const v1::Hyperparameters& values) {
  if (const auto& in = values.adam(); values.has_adam()) {
    return Adam{in.lr(),
                in.beta1(),
                in.beta2(),
                in.eps(),
                in.weight_decay(),
                in.decoupled_weight_decay(),
                in.bias_correction(),
                in.maximize()};
  }
  if (const auto& in = values.lion(); values.has_lion()) {
    return Lion{in.lr(), in.beta1(), in.beta2(), in.weight_decay()};
  }
  if (const auto& in = values.adagrad(); values.has_adagrad()) {
    return Adagrad{
        in.lr(),      in.lr_decay(), in.eps(), in.weight_decay(), in.initial_accumulator_value(),
        in.maximize()};
  }
  if (const auto& in = values.lamb(); values.has_lamb()) {
    return Lamb{in.lr(),           in.beta1(),     in.beta2(),     in.eps(),
                in.weight_decay(), in.min_trust(), in.max_trust(), in.bias_correction()};
  }
  const auto& in = values.sgd();
  return Sgd{in.lr(),           in.momentum(), in.dampening(),
             in.weight_decay(), in.nesterov(), in.maximize()};
}

}  // namespace zerod
