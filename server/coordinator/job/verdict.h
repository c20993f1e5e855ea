// Derives the outcome of an attempt from the shards' measurements.
#pragma once

#include <cmath>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "common/layout.h"
#include "common/tensor_set.h"
#include "server/exact_sum.h"
#include "zerod/v1/coordinator.pb.h"
#include "zerod/v1/daemon.pb.h"

namespace zerod::server {

struct Verdict {
  v1::Outcome outcome = v1::OUTCOME_VOID;
  double grad_norm = 0;
  float sum_factor = 0;
  TensorSet changed;
  TensorSet kept;  // the tensors whose sums stay for the next attempt
  std::string reason;
  absl::Status error;
  v1::Commit commit;         // the commit that counts, unless the attempt is void
  uint64_t state_owner = 0;  // the member whose client state that commit has
};

// Returns the sum of the weights of the step's micro-batches, added in their order, or nothing
// unless the shares have each exactly once. The shares must have passed CheckShare.
std::optional<double> WeightOfShares(std::span<const v1::Share* const> shares);

// Adds up the shards' measurements of one attempt.
class Tally {
 public:
  // `weight` is that of every member's micro-batches together.
  explicit Tally(double weight = 0) : weight_(weight) {}

  absl::Status Add(const Layout& layout, const v1::Measurement& measurement);
  absl::Status Add(const Layout& layout, const v1::TensorNorms& norms);

  // Describes the weighted mean gradient. The total is infinite if any value is not finite.
  // The tensors' norms are right only if the shards have measured by tensor.
  v1::Norm Norms(const Layout& layout) const;

  // Clips as torch.nn.utils.clip_grad_norm_ does. A `max_norm` of 0 is no limit. If there is a
  // `use`, the shards must have measured by tensor.
  Verdict Judge(const Layout& layout, double max_norm, const v1::GradientUse* use = nullptr) const;

  double weight() const { return weight_; }
  // Whether trainers have replaced any sums with the results of their own optimizer.
  bool has_results() const { return !with_result_.Empty(); }

  // Gives each of the update's tensors its ratio, which is 1 if no norms were added for it.
  void AddTrustRatios(const Layout& layout, v1::Update& update) const;

 private:
  struct TensorSquares {
    ExactSum weights;
    ExactSum direction;
  };

  double NormOf(double squares) const { return weight_ > 0 ? std::sqrt(squares) / weight_ : 0; }
  double SquaresOf(uint32_t tensor) const;

  double weight_;
  ExactSum squares_;
  std::map<uint32_t, ExactSum> gradient_squares_;  // by tensor
  TensorSet pushed_;
  TensorSet not_finite_;
  TensorSet not_a_number_;
  TensorSet with_result_;  // Their sums are no gradients any more.
  TensorSet without_result_;
  std::map<uint32_t, TensorSquares> of_tensor_;
};

}  // namespace zerod::server
