// Derives the outcome of an attempt from the shards' measurements.
#pragma once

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
  std::string reason;
  absl::Status error;
  v1::Commit commit;  // the commit that counts, unless the attempt is void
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

  // Returns the norm of the weighted mean gradient. It is infinite if any value is not finite.
  double GradNorm() const;

  // Clips as torch.nn.utils.clip_grad_norm_ does. A `max_norm` of 0 is no limit.
  Verdict Judge(const Layout& layout, double max_norm) const;

  // Gives each of the update's tensors its ratio, which is 1 if no norms were added for it.
  void AddTrustRatios(const Layout& layout, v1::Update& update) const;

 private:
  struct TensorSquares {
    ExactSum weights;
    ExactSum direction;
  };

  double weight_;
  ExactSum squares_;
  TensorSet pushed_;
  TensorSet not_finite_;
  std::map<uint32_t, TensorSquares> of_tensor_;
};

}  // namespace zerod::server
