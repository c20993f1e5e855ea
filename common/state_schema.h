// A job's optimizer state: the rule of each parameter group, and the slots that it keeps.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/encodings.h"
#include "zerod/dtype.h"
#include "zerod/optimizer.h"
#include "zerod/v1/job.pb.h"

namespace zerod {

// An array of optimizer state. Each trainable tensor of a group has one, in its own shape.
struct Slot {
  std::string name;
};

// One step's hyperparameters for a group, checked against the group's rule.
struct GroupValues {
  Hyperparameters hyperparameters;
  // The slots that these values use, in the kernels' order, as indexes into GroupRule::slots.
  std::vector<int> used_slots = {};
};

struct GroupRule {
  // Refuses a rule that the kernels do not have, or whose slots or scope are not theirs.
  static absl::StatusOr<GroupRule> Create(const v1::Rule& rule);

  // Refuses values of another rule, values out of range, and values that need a missing slot.
  absl::StatusOr<GroupValues> Read(const v1::Hyperparameters& message) const;
  // Returns the slots that `other` has and this rule has not.
  std::vector<std::string> LackingSlots(const v1::Rule& other) const;

  std::string name;
  std::vector<Slot> slots;
  bool needs_tensor_norms = false;
  bool takes_results = false;
  // What ToString says of it. Two rules are the same if their texts are.
  std::string text;
  bool needs_exact_state = false;  // whatever the job's precision
};

// It is immutable. Copies share their rules, which live as long as any copy does.
class StateSchema {
 public:
  static absl::StatusOr<StateSchema> Create(const v1::JobSpec& spec);

  uint32_t groups() const { return of_group_.size(); }
  const GroupRule& RuleOf(uint32_t group) const { return *of_group_[group]; }

  // Returns the name of each slot once, in the order of the groups.
  std::vector<std::string> SlotNames() const;
  // Returns the rules' names, joined by "+".
  std::string Name() const;

  // Returns how the daemons store the master and the slots of a trainable tensor.
  kernels::Encodings EncodingsOf(uint32_t group, DType dtype, int64_t elements) const;

  // Whether any group's rule does.
  bool NeedsTensorNorms() const;

 private:
  std::vector<std::shared_ptr<const GroupRule>> rules_;
  std::vector<const GroupRule*> of_group_;
  v1::StatePrecision precision_ = v1::STATE_PRECISION_FP32;
};

// Returns the rule of that name, with the scope that the name implies.
v1::Rule MakeRule(const std::string& name, std::span<const std::string> slots);

// Returns a text like "adam (exp_avg, exp_avg_sq)".
std::string ToString(const v1::Rule& rule);

// Returns the value of `zerod.state`, such as "int8".
std::string ToString(v1::StatePrecision precision);

// Returns the group's rule in a spec that need not have been checked.
const v1::Rule& RuleOf(const v1::JobSpec& spec, uint32_t group);

}  // namespace zerod
