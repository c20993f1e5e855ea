// The daemon's own formulas, for `python -m zerod plan`.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "common/footprint.h"
#include "common/os/host.h"
#include "common/state_schema.h"
#include "common/text.h"
#include "python/native/caller.h"
#include "python/native/parts.h"
#include "zerod/job.h"

namespace zerod::python {
namespace {

// Returns the footprint of a shard that is one trainable tensor and `state_words` of a trainer's
// optimizer, on a daemon with one --nvme-dir.
Footprint ShardFootprint(int64_t elements, const std::string& dtype, const std::string& rule,
                         const std::vector<std::string>& slots, StatePrecision precision,
                         int64_t state_words, Tier tier, uint64_t budget_bytes) {
  v1::JobSpec spec;
  spec.set_groups(1);
  spec.set_state_precision(static_cast<v1::StatePrecision>(precision));
  *spec.mutable_rule() = MakeRule(rule, slots);
  v1::TensorSpec& parameters = *spec.add_tensors();
  parameters.set_name("parameters");
  parameters.set_kind(v1::TENSOR_KIND_TRAINABLE);
  parameters.set_dtype(static_cast<v1::DType>(DTypeNamed(dtype)));
  parameters.add_shape(elements);
  if (state_words > 0) {
    v1::TensorSpec& state = *spec.add_tensors();
    state.set_name("state");
    state.set_kind(v1::TENSOR_KIND_STATE);
    state.set_dtype(v1::DTYPE_INT32);
    state.add_shape(state_words);
  }
  const Layout layout = OrRaise(Layout::Create(spec));
  const auto on = static_cast<v1::Tier>(tier);
  Footprint total{.memory_bytes = ShardOverheadBytes(layout, on, budget_bytes, 1)};
  for (const TensorLayout& tensor : layout.tensors()) {
    for (int64_t chunk = 0; chunk < tensor.chunks(); ++chunk) {
      total += ChunkFootprint(tensor, tensor.ChunkElements(chunk), on);
    }
  }
  return total;
}

}  // namespace

void BindSizes(nb::module_& module) {
  nb::class_<Footprint>(module, "Footprint")
      .def_ro("memory_bytes", &Footprint::memory_bytes)
      .def_ro("disk_bytes", &Footprint::disk_bytes)
      .def_ro("cached_bytes", &Footprint::cached_bytes);
  module.def("shard_footprint", ShardFootprint);
  module.def("staging_bytes", StagingBytes);
  module.def("lanes_bytes", [](Transport transport) {
    return kLanesPerTrainer *
           (transport == Transport::kGrpc ? kGrpcLaneFootprintBytes : kShmLaneFootprintBytes);
  });
  module.def("gpu_buffers_bytes", GpuBuffersBytes);
  module.def("headroom_bytes", HeadroomBytes);
  module.def("default_budget_bytes", DefaultBudgetBytes);
  module.def("usable_cpus", UsableCpus);
  module.def("format_bytes", FormatBytes);
  module.def("format_progress", FormatProgress);
  module.def("parse_bytes", [](const std::string& text) { return OrRaise(ParseBytes(text)); });
  module.def("check_tensor_names", [](uint64_t count, uint64_t size_bytes) {
    if (const absl::Status status = TensorNames{count, size_bytes}.CheckLimits(); !status.ok())
      Raise(status);
  });
  module.attr("MIN_WEIGHT") = kMinWeight;
  module.attr("MAX_WEIGHT") = kMaxWeight;
  module.attr("MAX_REPLICAS") = kMaxReplicas;
  module.attr("MAX_DESCRIPTION_BYTES") = kMaxDescriptionBytes;
  module.attr("MAX_CLIENT_STATE_BYTES") = kMaxClientStateBytes;
  module.attr("MAX_CHANGED_BUFFERS_BYTES") = kMaxChangedBuffersBytes;
}

}  // namespace zerod::python
