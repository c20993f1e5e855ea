#include "kernels/rules.h"

namespace zerod::kernels {

Rule PrepareRule(const Hyperparameters& hyperparameters, float sum_factor, int64_t update_count) {
  return std::visit(
      [&](const auto& values) -> Rule { return Prepare(values, sum_factor, update_count); },
      hyperparameters);
}

}  // namespace zerod::kernels
