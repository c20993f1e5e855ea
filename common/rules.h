// Lists the rules of zerod/optimizer.h, and carries their hyperparameters to and from the protocol.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "zerod/optimizer.h"
#include "zerod/v1/job.pb.h"

namespace zerod {

// Returns every rule, with its default values.
std::vector<Hyperparameters> KnownRules();
std::vector<std::string_view> KnownRuleNames();
// Returns the default values of the rule of that name.
absl::StatusOr<Hyperparameters> FindRule(std::string_view name);

// The result points into `values`.
RuleDescription DescribeRule(Hyperparameters& values);
// Returns the value of a hyperparameter that the rule has. A flag counts as 0 or 1.
double ValueOf(const RuleDescription& rule, std::string_view name);

// Refuses values that are out of range.
absl::Status CheckValues(Hyperparameters values);

// Returns the factor on a tensor's step, from the sums of the squares of its weights and of its
// update's direction. It is 1 for a rule that needs no tensor norms.
float TrustRatio(const Hyperparameters& values, double weight_squares, double direction_squares);

// The message names each rule and each hyperparameter as its description does.
v1::Hyperparameters ToProto(Hyperparameters values);
// Returns nothing if the message has no rule that this release knows.
std::optional<Hyperparameters> FromProto(const v1::Hyperparameters& message);

}  // namespace zerod
