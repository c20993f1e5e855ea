#include "python/native/values.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include <array>

#include "common/rules.h"
#include "python/native/caller.h"

namespace zerod::python {
namespace {

const char* OutcomeName(Outcome outcome) {
  return std::array{"applied", "skipped", "void"}.at(static_cast<size_t>(outcome) - 1);
}

Hyperparameters ToHyperparameters(const std::string& rule, const nb::dict& group) {
  Hyperparameters values = OrRaise(FindRule(rule));
  for (const RuleDescription::Hyperparameter& each : DescribeRule(values).hyperparameters) {
    const nb::object given = group[nb::cast(each.name)];
    std::visit([&]<typename T>(T* value) { *value = nb::cast<T>(given); }, each.value);
  }
  return values;
}

// Returns, by name, each rule's default values, its slots, and whether it needs tensor norms.
nb::dict DescribeRules() {
  nb::dict rules;
  for (Hyperparameters& values : KnownRules()) {
    const RuleDescription rule = DescribeRule(values);
    const nb::dict defaults;
    for (const RuleDescription::Hyperparameter& each : rule.hyperparameters) {
      std::visit([&](const auto* value) { defaults[nb::cast(each.name)] = *value; }, each.value);
    }
    const nb::dict slots;
    for (const auto& slot : rule.slots) slots[nb::cast(slot.name)] = slot.needed_by;
    rules[nb::cast(rule.name)] = nb::make_tuple(defaults, slots, rule.needs_tensor_norms);
  }
  return rules;
}

}  // namespace

JobSpec ToSpec(const std::vector<TensorTuple>& tensors, const std::vector<RuleTuple>& rules,
               const std::string& description, StatePrecision precision) {
  JobSpec spec{.groups = static_cast<uint32_t>(rules.size()),
               .description = description,
               .state_precision = precision};
  for (const auto& [name, slots] : rules) spec.group_rules.push_back({name, slots});
  for (const auto& [name, aliases, kind, dtype, shape, group] : tensors) {
    if (!IsValid(DTypeNamed(dtype)))
      Raise(Invalid("'", name, "' is ", dtype, ", which is not supported"));
    spec.tensors.push_back({name, shape, DTypeNamed(dtype), kind, group, aliases});
  }
  return spec;
}

std::vector<Hyperparameters> ToGroups(const GroupTuples& groups) {
  std::vector<Hyperparameters> all;
  all.reserve(groups.size());
  for (const auto& [rule, group] : groups) all.push_back(ToHyperparameters(rule, group));
  return all;
}

Commit ToCommit(const CommitTuple& tuple) {
  const auto& [groups, max_norm, state, description, factors, ignored, kept, restates] = tuple;
  Commit commit{.max_norm = max_norm,
                .client_state = FromBytes(state),
                .description = FromBytes(description),
                .factors = factors,
                .ignored = ignored,
                .kept = kept,
                .restates = restates};
  commit.groups = ToGroups(groups);
  return commit;
}

void BindValues(nb::module_& module) {
  module.def("describe_rules", DescribeRules);
  nb::enum_<TensorKind>(module, "Kind")
      .value("TRAINABLE", TensorKind::kTrainable)
      .value("FROZEN", TensorKind::kFrozen)
      .value("BUFFER", TensorKind::kBuffer)
      .value("STATE", TensorKind::kState);
  nb::enum_<Transport>(module, "Transport")
      .value("auto", Transport::kAuto)
      .value("shm", Transport::kShm)
      .value("grpc", Transport::kGrpc)
      .value("nccl", Transport::kNccl);
  nb::enum_<StatePrecision>(module, "StatePrecision")
      .value("fp32", StatePrecision::kFp32)
      .value("bf16", StatePrecision::kBf16)
      .value("int8", StatePrecision::kInt8);
  nb::enum_<Tier>(module, "Tier")
      .value("cpu", Tier::kCpu)
      .value("nvme", Tier::kNvme)
      .value("gpu", Tier::kGpu);
  nb::class_<Admission::Shard>(module, "Shard")
      .def_ro("address", &Admission::Shard::address)
      .def_ro("host", &Admission::Shard::host)
      .def_ro("transport", &Admission::Shard::transport)
      .def_ro("memory_bytes", &Admission::Shard::memory_bytes)
      .def_ro("disk_bytes", &Admission::Shard::disk_bytes)
      .def_ro("gpu_bytes", &Admission::Shard::gpu_bytes)
      .def_ro("gpus", &Admission::Shard::gpus)
      .def_ro("bytes_on_gpus", &Admission::Shard::bytes_on_gpus)
      .def_ro("overflow_bytes", &Admission::Shard::overflow_bytes)
      .def_ro("uses_ipc", &Admission::Shard::uses_ipc);
  nb::class_<ChunkPlace>(module, "ChunkPlace")
      .def_ro("elements", &ChunkPlace::elements)
      .def_ro("shard", &ChunkPlace::shard)
      .def_ro("gpu", &ChunkPlace::gpu);
  nb::class_<Progress>(module, "Progress")
      .def_ro("step", &Progress::step)
      .def_ro("skipped_steps", &Progress::skipped_steps)
      .def_prop_ro("last_outcome",
                   [](const Progress& self) -> std::optional<std::string> {
                     if (!self.last_outcome) return std::nullopt;
                     return OutcomeName(*self.last_outcome);
                   })
      .def_prop_ro("client_state", [](const Progress& self) { return ToBytes(self.client_state); });
  nb::class_<Admission>(module, "Admission")
      .def_ro("job_id", &Admission::job_id)
      .def_ro("restored_from", &Admission::restored_from)
      .def_ro("trainers", &Admission::trainers)
      .def_ro("needs_weights", &Admission::needs_weights)
      .def_ro("is_resumed", &Admission::is_resumed)
      .def_ro("must_follow", &Admission::must_follow)
      .def_ro("unwritten", &Admission::unwritten)
      .def_ro("progress", &Admission::progress)
      .def_ro("tier", &Admission::tier)
      .def_ro("last_grad_norm", &Admission::last_grad_norm)
      .def_prop_ro("own_step",
                   [](const Admission& self) -> std::optional<std::pair<double, uint32_t>> {
                     if (!self.own_step) return std::nullopt;
                     return std::pair(self.own_step->grad_norm, self.own_step->trainers);
                   })
      .def_ro("replicas", &Admission::replicas)
      .def_ro("shards", &Admission::shards)
      .def_ro("slots", &Admission::slots);
  nb::class_<Loaded>(module, "Loaded")
      .def_ro("path", &Loaded::path)
      .def_ro("tensors", &Loaded::tensors)
      .def_ro("progress", &Loaded::progress)
      .def_ro("warnings", &Loaded::warnings)
      .def_ro("lacking_slots", &Loaded::lacking_slots)
      .def_ro("other_shapes", &Loaded::other_shapes)
      .def_prop_ro("user_state", [](const Loaded& self) { return ToBytes(self.user_state); })
      .def("raise_error", [](const Loaded& self) {
        if (!self.error.ok()) Raise(self.error, kCheckpointError);
      });
  nb::class_<Norms>(module, "Norms")
      .def_ro("total", &Norms::total)
      .def_ro("weight", &Norms::weight)
      .def_ro("of_tensor", &Norms::of_tensor)
      .def_prop_ro("seat",
                   [](const Norms& self) { return std::pair(self.seat.index, self.seat.count); });
  nb::class_<Decision>(module, "Decision")
      .def_prop_ro("outcome", [](const Decision& self) { return OutcomeName(self.outcome); })
      .def_ro("step", &Decision::step)
      .def_ro("grad_norm", &Decision::grad_norm)
      .def_ro("trainers", &Decision::trainers)
      .def_ro("changed", &Decision::changed)
      .def_ro("reason", &Decision::reason)
      .def_ro("warning", &Decision::warning)
      .def_ro("moved", &Decision::moved)
      .def_ro("keeps_sums", &Decision::keeps_sums)
      .def("raise_error", [](const Decision& self) {
        if (!self.error.ok()) Raise(self.error);
      });
}

}  // namespace zerod::python
