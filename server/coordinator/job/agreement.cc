#include "server/coordinator/job/agreement.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/messages.h"
#include "common/state_schema.h"
#include "zerod/dtype.h"

namespace zerod::server {
namespace {

bool Same(const google::protobuf::MessageLite& a, const google::protobuf::MessageLite& b) {
  return a.SerializeAsString() == b.SerializeAsString();
}

// An offered spec has not been checked, so its names may hold anything.
std::string Quote(const std::string& name) {
  return absl::StrCat("'", absl::Utf8SafeCHexEscape(name), "'");
}

std::string Describe(const v1::TensorSpec& tensor) {
  std::string text = absl::StrCat(Quote(tensor.name()), " (",
                                  std::string(Name(static_cast<DType>(tensor.dtype()))), " [",
                                  absl::StrJoin(tensor.shape(), ", "), "], ");
  if (tensor.kind() == v1::TENSOR_KIND_TRAINABLE) {
    absl::StrAppend(&text, "trained in group ", tensor.group());
  } else {
    absl::StrAppend(&text, tensor.kind() == v1::TENSOR_KIND_BUFFER  ? "a buffer"
                           : tensor.kind() == v1::TENSOR_KIND_STATE ? "optimizer state"
                                                                    : "frozen");
  }
  for (const std::string& alias : tensor.aliases()) {
    absl::StrAppend(&text, ", tied to ", Quote(alias));
  }
  if (tensor.chunk_elements() != 0) absl::StrAppend(&text, ", chunks of ", tensor.chunk_elements());
  return text + ")";
}

std::string Contrast(const std::string& offered, const std::string& job) {
  return absl::StrCat("it has ", offered, " where the job has ", job);
}

bool IsPartOf(const v1::Rule& part, const v1::Rule& whole) {
  const auto is_in_whole = [&](auto& slot) { return std::ranges::count(whole.slots(), slot) > 0; };
  return part.name() == whole.name() && std::ranges::all_of(part.slots(), is_in_whole);
}

}  // namespace

std::optional<std::string> SpecDifference(const v1::JobSpec& job, const v1::JobSpec& offered,
                                          bool may_lack_slots) {
  for (int i = 0; i < std::max(job.tensors_size(), offered.tensors_size()); ++i) {
    const auto has = [i](const v1::JobSpec& spec) { return i < spec.tensors_size(); };
    if (has(job) && has(offered) && Same(job.tensors(i), offered.tensors(i))) continue;
    const auto tensor = [&](const v1::JobSpec& spec) {
      return has(spec) ? Describe(spec.tensors(i)) : "no more tensors";
    };
    return Contrast(tensor(offered), tensor(job));
  }
  for (uint32_t group = 0; group < std::min(job.groups(), offered.groups()); ++group) {
    const v1::Rule& own = RuleOf(job, group);
    const v1::Rule& other = RuleOf(offered, group);
    if (Same(own, other) || (may_lack_slots && IsPartOf(other, own))) continue;
    return Contrast("the rule " + ToString(other), ToString(own));
  }
  if (job.state_precision() != offered.state_precision()) {
    return Contrast(ToString(offered.state_precision()) + " optimizer state",
                    ToString(job.state_precision()));
  }
  if (job.groups() != offered.groups()) {
    return Contrast(absl::StrCat(offered.groups(), " parameter groups"),
                    absl::StrCat(job.groups()));
  }
  return std::nullopt;
}

std::optional<std::string> CommitDifference(const v1::Commit& a, const v1::Commit& b) {
  if (a.max_norm() != b.max_norm()) {
    return absl::StrCat("the clip limit: ", a.max_norm(), " and ", b.max_norm());
  }
  for (int group = 0; group < a.groups_size(); ++group) {
    if (Same(a.groups(group), b.groups(group))) continue;
    return absl::StrCat("parameter group ", group, ": ", a.groups(group).ShortDebugString(),
                        " and ", b.groups(group).ShortDebugString());
  }
  return std::nullopt;
}

bool IsSameUse(const v1::GradientUse& a, const v1::GradientUse& b) {
  // Trainers compute factors from the same norms, but perhaps on devices that round differently.
  const auto is_close = [](float x, float y) {
    return std::isfinite(x) ? std::abs(x - y) <= 1e-5F * std::abs(x) : !std::isfinite(y);
  };
  for (int tensor = 0; tensor < std::max(a.factors_size(), b.factors_size()); ++tensor) {
    if (!is_close(FactorOf(a, tensor), FactorOf(b, tensor))) return false;
  }
  return Same(a.ignored(), b.ignored()) && Same(a.kept(), b.kept());
}

bool IsSameReopen(const v1::Reopen& a, const v1::Reopen& b) {
  return a.continues() == b.continues() && a.restarts() == b.restarts() &&
         Same(a.revision(), b.revision());
}

}  // namespace zerod::server
