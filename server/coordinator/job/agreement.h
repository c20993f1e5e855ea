// What the trainers of one job must agree on. Each function names the first difference.
#pragma once

#include <optional>
#include <string>

#include "zerod/v1/coordinator.pb.h"

namespace zerod::server {

// The text is phrased for the trainer that sent `offered`. If that `may_lack_slots`, it is no
// difference that the job's rules have more.
std::optional<std::string> SpecDifference(const v1::JobSpec& job, const v1::JobSpec& offered,
                                          bool may_lack_slots = false);

// The commits' client states are not compared, since they may differ.
std::optional<std::string> CommitDifference(const v1::Commit& a, const v1::Commit& b);

bool IsSameUse(const v1::GradientUse& a, const v1::GradientUse& b);
bool IsSameReopen(const v1::Reopen& a, const v1::Reopen& b);

}  // namespace zerod::server
