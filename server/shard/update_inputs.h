// The coordinator's Update command, checked against the job and indexed by tensor.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "common/layout.h"
#include "common/state_schema.h"
#include "common/status.h"
#include "common/tensor_set.h"
#include "zerod/v1/daemon.pb.h"

namespace zerod::server {

struct UpdateInputs {
  struct OfTensor {
    int64_t update_count = 0;
    float trust_ratio = 1;
    float factor = 1;
  };

  static absl::StatusOr<UpdateInputs> Create(const Layout& layout, const v1::Update& update,
                                             bool is_probe) {
    UpdateInputs inputs{update.attempt(), update.sum_factor(), update.buffer_source(),
                        TensorSet(update.tensors()), TensorSet(update.kept())};
    const std::vector<uint32_t> ids = inputs.tensors.Ids();
    const bool has_norms = layout.schema().NeedsTensorNorms();
    if (!inputs.tensors.Within(layout.tensors().size()) || (is_probe && !has_norms) ||
        update.update_counts_size() != std::ssize(ids) ||
        update.trust_ratios_size() != (has_norms && !is_probe ? std::ssize(ids) : 0) ||
        (!update.factors().empty() && update.factors_size() != std::ssize(ids)) ||
        static_cast<uint32_t>(update.groups_size()) != layout.schema().groups()) {
      return Invalid("the update does not fit the job");
    }
    for (const v1::Hyperparameters& group : update.groups()) {
      const GroupRule& rule = layout.schema().RuleOf(inputs.groups.size());
      ZEROD_ASSIGN_OR_RETURN(inputs.groups.emplace_back(), rule.Read(group));
    }
    inputs.of_tensor.resize(layout.tensors().size());
    for (int i = 0; i < std::ssize(ids); ++i) {
      inputs.of_tensor[ids[i]] = {static_cast<int64_t>(update.update_counts(i)),
                                  update.trust_ratios().empty() ? 1 : update.trust_ratios(i),
                                  update.factors().empty() ? 1 : update.factors(i)};
    }
    return inputs;
  }

  uint64_t attempt = 0;  // the attempt whose sums are used
  float sum_factor = 0;
  uint64_t buffer_source = 0;  // the member whose staged buffers are adopted
  TensorSet tensors;
  TensorSet kept;
  std::vector<GroupValues> groups = {};
  std::vector<OfTensor> of_tensor = {};
};

}  // namespace zerod::server
