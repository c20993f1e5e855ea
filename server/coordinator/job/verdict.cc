#include "server/coordinator/job/verdict.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "common/messages.h"
#include "common/rules.h"
#include "common/status.h"

namespace zerod::server {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

}  // namespace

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
  for (const v1::Measurement::OfTensor& own : measurement.of_tensors()) {
    if (!pushed.Has(own.tensor()) ||
        !gradient_squares_[own.tensor()].AddLimbs(own.sum_of_squares())) {
      return Invalid("the measurement is malformed");
    }
  }
  pushed_.Add(pushed);
  not_finite_.Add(not_finite);
  not_a_number_.Add(TensorSet(measurement.not_a_number()).Intersect(not_finite));
  with_result_.Add(TensorSet(measurement.with_result()));
  without_result_.Add(TensorSet(measurement.without_result()));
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

double Tally::SquaresOf(uint32_t tensor) const {
  const auto found = gradient_squares_.find(tensor);
  return found == gradient_squares_.end() ? 0 : found->second.Value();
}

v1::Norm Tally::Norms(const Layout& layout) const {
  v1::Norm norm;
  norm.set_grad_norm(not_finite_.Empty() ? NormOf(squares_.Value()) : kInfinity);
  norm.set_weight(weight_);
  TensorSet gradients;
  for (const uint32_t tensor : pushed_.Ids()) {
    if (!layout.tensors()[tensor].trainable()) continue;
    gradients.Add(tensor);
    const double not_finite = not_a_number_.Has(tensor) ? std::nan("") : kInfinity;
    norm.add_tensor_norms(not_finite_.Has(tensor) ? not_finite : NormOf(SquaresOf(tensor)));
  }
  *norm.mutable_tensors() = gradients.ToProto();
  return norm;
}

Verdict Tally::Judge(const Layout& layout, double max_norm, const v1::GradientUse* use) const {
  Verdict verdict{.outcome = v1::OUTCOME_APPLIED};
  TensorSet used = pushed_;
  TensorSet not_finite = not_finite_;
  double squares = squares_.Value();
  if (use != nullptr) {
    verdict.kept = TensorSet(use->kept()).Intersect(pushed_);
    used.Remove(verdict.kept);
    used.Remove(TensorSet(use->ignored()));
    not_finite = not_finite.Intersect(used);
    squares = 0;
    for (const uint32_t tensor : used.Ids()) {
      const double factor = FactorOf(*use, tensor);
      if (!std::isfinite(factor)) not_finite.Add(tensor);
      squares += factor * factor * SquaresOf(tensor);
    }
  }
  verdict.grad_norm = not_finite.Empty() ? NormOf(squares) : kInfinity;
  TensorSet gradients;  // with the state that trainers have computed from them
  for (const uint32_t tensor : used.Ids()) {
    const bool is_buffer = layout.tensors()[tensor].kind() == v1::TENSOR_KIND_BUFFER;
    (is_buffer ? verdict.changed : gradients).Add(tensor);
  }
  if (!not_finite.Empty()) {
    verdict.outcome = v1::OUTCOME_SKIPPED;
    verdict.reason = layout.tensors()[not_finite.Ids().front()].name();
  } else if (const TensorSet lacking = without_result_.Intersect(used); !lacking.Empty()) {
    const std::string& name = layout.tensors()[lacking.Ids().front()].name();
    return {.reason = "no trainer has run the optimizer for '" + name + "'"};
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
