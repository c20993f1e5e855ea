// Which optimizer rules the protocol knows, and which hyperparameters they accept.
#pragma once

#include <span>
#include <string>

#include "absl/status/status.h"
#include "zerod/optimizer.h"
#include "zerod/v1/job.pb.h"

namespace zerod {

// Returns the rule of that name, with the scope that the name implies.
v1::Rule MakeRule(const std::string& name, std::span<const std::string> slots);

// Refuses a rule that the kernels do not have, or whose slots or scope are not theirs.
absl::Status CheckRule(const v1::Rule& rule);

// Refuses values of another rule, and values out of range.
absl::Status CheckHyperparameters(const v1::Rule& rule, const v1::Hyperparameters& values);

v1::Hyperparameters ToProto(const Hyperparameters& values);

// `values` must have passed CheckHyperparameters.
Hyperparameters FromProto(const v1::Hyperparameters& values);

}  // namespace zerod
