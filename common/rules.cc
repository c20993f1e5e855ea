#include "common/rules.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "absl/strings/str_join.h"
#include "common/status.h"

namespace zerod {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Hyperparameter = RuleDescription::Hyperparameter;

template <typename... Rule>
std::vector<Hyperparameters> Defaults(const std::variant<Rule...>& /*any*/) {
  return {Rule{}...};
}

const FieldDescriptor* FieldOf(const Message& message, std::string_view name) {
  return message.GetDescriptor()->FindFieldByName(std::string(name));
}

double ValueOf(const Hyperparameter& each) {
  return std::visit([](const auto* value) { return static_cast<double>(*value); }, each.value);
}

}  // namespace

std::vector<Hyperparameters> KnownRules() { return Defaults(Hyperparameters()); }

std::vector<std::string_view> KnownRuleNames() {
  std::vector<std::string_view> names;
  for (Hyperparameters& values : KnownRules()) names.push_back(DescribeRule(values).name);
  return names;
}

absl::StatusOr<Hyperparameters> FindRule(std::string_view name) {
  static const auto* const names = new std::vector(KnownRuleNames());
  const auto found = std::ranges::find(*names, name);
  if (found != names->end()) return KnownRules()[found - names->begin()];
  return Invalid("there is no optimizer rule '", std::string(name), "'; there are ",
                 absl::StrJoin(*names, ", ", absl::StreamFormatter()));
}

RuleDescription DescribeRule(Hyperparameters& values) {
  return std::visit([](auto& rule) { return Describe(rule); }, values);
}

double ValueOf(const RuleDescription& rule, std::string_view name) {
  return ValueOf(*std::ranges::find(rule.hyperparameters, name, &Hyperparameter::name));
}

absl::Status CheckValues(Hyperparameters values) {
  for (const Hyperparameter& each : DescribeRule(values).hyperparameters) {
    const double value = ValueOf(each);
    if (value >= 0 && value < each.below) continue;
    const bool has_limit = each.below != Hyperparameter().below;
    return Invalid(std::string(each.name), " is ", value, "; it must be at least 0 and ",
                   has_limit ? absl::StrCat("below ", each.below) : "finite");
  }
  const Lamb* const lamb = std::get_if<Lamb>(&values);
  if (lamb == nullptr || lamb->min_trust <= lamb->max_trust) return absl::OkStatus();
  return Invalid("the trust ratio's bounds are ", lamb->min_trust, " and ", lamb->max_trust,
                 ", in the wrong order");
}

float TrustRatio(const Hyperparameters& values, double weight_squares, double direction_squares) {
  const Lamb* const lamb = std::get_if<Lamb>(&values);
  if (lamb == nullptr || weight_squares == 0 || direction_squares == 0) return 1;
  const double ratio = std::sqrt(weight_squares / direction_squares);
  return static_cast<float>(std::clamp(ratio, lamb->min_trust, lamb->max_trust));
}

v1::Hyperparameters ToProto(Hyperparameters values) {
  const RuleDescription rule = DescribeRule(values);
  v1::Hyperparameters message;
  Message& own = *message.GetReflection()->MutableMessage(&message, FieldOf(message, rule.name));
  for (const Hyperparameter& each : rule.hyperparameters) {
    if (const auto* const flag = std::get_if<bool*>(&each.value)) {
      own.GetReflection()->SetBool(&own, FieldOf(own, each.name), **flag);
    } else {
      own.GetReflection()->SetDouble(&own, FieldOf(own, each.name), ValueOf(each));
    }
  }
  return message;
}

std::optional<Hyperparameters> FromProto(const v1::Hyperparameters& message) {
  const FieldDescriptor* const rule =
      message.GetDescriptor()->FindFieldByNumber(message.rule_case());
  if (rule == nullptr) return std::nullopt;
  Hyperparameters values = FindRule(rule->name()).value();
  const Message& own = message.GetReflection()->GetMessage(message, rule);
  for (const Hyperparameter& each : DescribeRule(values).hyperparameters) {
    if (const auto* const flag = std::get_if<bool*>(&each.value)) {
      **flag = own.GetReflection()->GetBool(own, FieldOf(own, each.name));
    } else {
      *std::get<double*>(each.value) = own.GetReflection()->GetDouble(own, FieldOf(own, each.name));
    }
  }
  return values;
}

}  // namespace zerod
