#include "common/state_schema.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/protocol.h"
#include "common/rules.h"
#include "common/status.h"
#include "common/text.h"

namespace zerod {
namespace {

v1::Rule::Scope ScopeOf(const RuleDescription& rule) {
  return rule.needs_tensor_norms ? v1::Rule::SCOPE_TENSOR_NORMS : v1::Rule::SCOPE_ELEMENTWISE;
}

void AddOnce(std::vector<std::string>& names, const std::string& name) {
  if (std::ranges::count(names, name) == 0) names.push_back(name);
}

}  // namespace

absl::StatusOr<GroupRule> GroupRule::Create(const v1::Rule& rule) {
  ZEROD_RETURN_IF_ERROR(CheckName("the optimizer rule's name", rule.name()));
  ZEROD_ASSIGN_OR_RETURN(Hyperparameters defaults, FindRule(rule.name()));
  const RuleDescription known = DescribeRule(defaults);
  GroupRule created{rule.name(), {}, known.needs_tensor_norms, known.takes_results, ToString(rule)};
  created.needs_exact_state = known.takes_results;
  std::vector<std::string> all;
  for (const RuleDescription::Slot& slot : known.slots) {
    const std::string& name = all.emplace_back(slot.name);
    if (slot.needed_by.empty() || std::ranges::count(rule.slots(), name) > 0) {
      created.slots.push_back({name});
      created.needs_exact_state |= slot.must_be_exact;
    }
  }
  if (!std::ranges::equal(created.slots, rule.slots(), {}, &Slot::name)) {
    return all.size() == 1
               ? Invalid("the only slot of ", rule.name(), " is ", all.front())
               : Invalid("the slots of ", rule.name(), " are ", absl::StrJoin(all, " and "));
  }
  if (rule.scope() == ScopeOf(known)) return created;
  return Invalid(rule.name(), known.needs_tensor_norms ? " needs tensor norms" : " is elementwise");
}

absl::StatusOr<GroupValues> GroupRule::Read(const v1::Hyperparameters& message) const {
  std::optional<Hyperparameters> given = FromProto(message);
  const RuleDescription rule = given ? DescribeRule(*given) : RuleDescription();
  if (!given || rule.name != name) {
    return Invalid("the hyperparameters are not those of the job's rule, ", name);
  }
  ZEROD_RETURN_IF_ERROR(CheckValues(*given));
  GroupValues values{*given};
  for (const RuleDescription::Slot& slot : rule.slots) {
    if (!slot.needed_by.empty() && ValueOf(rule, slot.needed_by) == 0) continue;
    const auto found = std::ranges::find(slots, slot.name, &Slot::name);
    if (found == slots.end()) {
      const std::string cause(slot.needed_by);
      return Invalid(cause, " is ", ValueOf(rule, cause), ", but the job was created without ",
                     cause, " and keeps no buffer for it");
    }
    values.used_slots.push_back(static_cast<int>(found - slots.begin()));
  }
  return values;
}

std::vector<std::string> GroupRule::LackingSlots(const v1::Rule& other) const {
  std::vector<std::string> lacking;
  for (const std::string& slot : other.slots()) {
    if (std::ranges::count(slots, slot, &Slot::name) == 0) lacking.push_back(slot);
  }
  return lacking;
}

absl::StatusOr<StateSchema> StateSchema::Create(const v1::JobSpec& spec) {
  if (spec.groups() == 0 || spec.groups() > kMaxGroups) {
    return Invalid("a job needs 1 to ", kMaxGroups, " parameter groups, not ", spec.groups());
  }
  if (!spec.group_rules().empty() && std::cmp_not_equal(spec.group_rules_size(), spec.groups())) {
    return Invalid("got ", spec.group_rules_size(), " rules for ", spec.groups(),
                   " parameter groups");
  }
  if (!v1::StatePrecision_IsValid(spec.state_precision())) {
    return Invalid("the precision of the optimizer's state is unknown");
  }
  StateSchema schema;
  schema.precision_ = spec.state_precision();
  for (uint32_t group = 0; group < spec.groups(); ++group) {
    ZEROD_ASSIGN_OR_RETURN(GroupRule rule, GroupRule::Create(zerod::RuleOf(spec, group)));
    auto same =
        std::ranges::find_if(schema.rules_, [&](auto& each) { return each->text == rule.text; });
    if (same == schema.rules_.end()) {
      same = schema.rules_.insert(same, std::make_shared<const GroupRule>(std::move(rule)));
    }
    schema.of_group_.push_back(same->get());
  }
  return schema;
}

std::vector<std::string> StateSchema::SlotNames() const {
  std::vector<std::string> names;
  for (const auto& rule : rules_) {
    for (const Slot& slot : rule->slots) AddOnce(names, slot.name);
  }
  return names;
}

std::string StateSchema::Name() const {
  std::vector<std::string> names;
  for (const auto& rule : rules_) AddOnce(names, rule->name);
  return absl::StrJoin(names, "+");
}

kernels::Encodings StateSchema::EncodingsOf(uint32_t group, DType dtype, int64_t elements) const {
  using kernels::Encoding;
  // Biases and norms would save next to nothing, and each of their elements affects many outputs.
  constexpr int64_t kFewestRoundedElements = 4096;
  const GroupRule& rule = RuleOf(group);
  const bool is_exact = precision_ == v1::STATE_PRECISION_FP32 ||
                        elements < kFewestRoundedElements || rule.needs_exact_state;
  const bool is_int8 = !is_exact && precision_ == v1::STATE_PRECISION_INT8;
  kernels::Encodings encodings;
  if (dtype == DType::kBFloat16) {
    encodings.master = is_int8 ? Encoding::kRemainder8 : Encoding::kRemainder16;
  }
  if (!is_exact) encodings.slots = is_int8 ? Encoding::kBlock8 : Encoding::kBFloat16;
  return encodings;
}

bool StateSchema::NeedsTensorNorms() const {
  return std::ranges::any_of(rules_, &GroupRule::needs_tensor_norms);
}

v1::Rule MakeRule(const std::string& name, std::span<const std::string> slots) {
  v1::Rule rule;
  rule.set_name(name);
  rule.mutable_slots()->Add(slots.begin(), slots.end());
  if (absl::StatusOr<Hyperparameters> known = FindRule(name); known.ok()) {
    rule.set_scope(ScopeOf(DescribeRule(*known)));
  }
  return rule;
}

std::string ToString(const v1::Rule& rule) {
  return absl::StrCat(rule.name(), " (",
                      rule.slots().empty() ? "no state" : absl::StrJoin(rule.slots(), ", "), ")");
}

std::string ToString(v1::StatePrecision precision) {
  return absl::AsciiStrToLower(
      absl::StripPrefix(v1::StatePrecision_Name(precision), "STATE_PRECISION_"));
}

const v1::Rule& RuleOf(const v1::JobSpec& spec, uint32_t group) {
  const bool has_own = std::cmp_less(group, spec.group_rules_size());
  return has_own ? spec.group_rules(static_cast<int>(group)) : spec.rule();
}

}  // namespace zerod
