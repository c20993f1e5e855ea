#include "server/coordinator/job/verdict.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "common/rules.h"
#include "common/status.h"

namespace zerod::server {

std::optional<double> WeightOfShares(std::span<const v1::Share* const> shares) {
  std::vector<std::optional<double>> weights(shares.front()->total());
  for (const v1::Share* share : shares) {
    if (share->total() != weights.size()) return std::nullopt;
    for (const v1::Share::MicroBatch& each : share->micro_batches()) {
      if (std::exchange(weights[each.index()], each.weight())) return std::nullopt;
    }
  }
  double total = 0;
  for (const std::optional<double>& weight : weights) {
    if (!weight) return std::nullopt;
    total += *weight;
  }
  return total;
}

absl::Status Tally::Add(const Layout& layout, const v1::Measurement& measurement) {
  const TensorSet pushed(measurement.pushed());
  const TensorSet not_finite(measurement.not_finite());
  if (!squares_.AddLimbs(measurement.sum_of_squares()) || !pushed.Within(layout.tensors().size()) ||
      !not_finite.Within(layout.tensors().size())) {
    return Invalid("the measurement is malformed");
  }
  pushed_.Add(pushed);
  not_finite_.Add(not_finite);
  return absl::OkStatus();
}

absl::Status Tally::Add(const Layout& layout, const v1::TensorNorms& norms) {
  for (const v1::TensorNorms::Part& part : norms.parts()) {
    if (part.tensor() >= layout.tensors().size() ||
        !of_tensor_[part.tensor()].weights.AddLimbs(part.weight_squares()) ||
        !of_tensor_[part.tensor()].direction.AddLimbs(part.direction_squares())) {
      return Invalid("the tensor norms are malformed");
    }
  }
  return absl::OkStatus();
}

void Tally::AddTrustRatios(const Layout& layout, v1::Update& update) const {
  std::vector<std::optional<Hyperparameters>> groups;
  for (const v1::Hyperparameters& group : update.groups()) groups.push_back(FromProto(group));
  for (const uint32_t tensor : TensorSet(update.tensors()).Ids()) {
    const std::optional<Hyperparameters>& values = groups[layout.tensors()[tensor].group()];
    const auto found = of_tensor_.find(tensor);
    update.add_trust_ratios(
        values && found != of_tensor_.end()
            ? TrustRatio(*values, found->second.weights.Value(), found->second.direction.Value())
            : 1);
  }
}

double Tally::GradNorm() const {
  if (!not_finite_.Empty()) return std::numeric_limits<double>::infinity();
  return weight_ > 0 ? std::sqrt(squares_.Value()) / weight_ : 0;
}

Verdict Tally::Judge(const Layout& layout, double max_norm) const {
  Verdict verdict{.outcome = v1::OUTCOME_APPLIED, .grad_norm = GradNorm()};
  TensorSet gradients;
  for (uint32_t tensor : pushed_.Ids()) {
    (layout.tensors()[tensor].trainable() ? gradients : verdict.changed).Add(tensor);
  }
  if (!not_finite_.Empty()) {
    verdict.outcome = v1::OUTCOME_SKIPPED;
    verdict.reason = layout.tensors()[not_finite_.Ids().front()].name();
  } else if (weight_ > 0) {
    const double clip = max_norm > 0 ? std::min(1.0, max_norm / (verdict.grad_norm + 1e-6)) : 1;
    verdict.sum_factor = static_cast<float>(clip / weight_);
    verdict.changed.Add(gradients);
  } else if (!gradients.Empty()) {
    const std::string reason = "gradients were pushed, but the sealed weights add up to 0";
    return {.reason = reason, .error = Invalid(reason)};
  }
  return verdict;
}

}  // namespace zerod::server
