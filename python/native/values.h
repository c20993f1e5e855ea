// The client's plain values, as Python spells them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <tuple>
#include <vector>

#include "zerod/trainer.h"

namespace zerod::python {

// name, aliases, kind, dtype, shape, group
using TensorTuple = std::tuple<std::string, std::vector<std::string>, TensorKind, std::string,
                               std::vector<int64_t>, uint32_t>;
// name, slots
using RuleTuple = std::pair<std::string, std::vector<std::string>>;
// Each group's rule and values
using GroupTuples = std::vector<std::pair<std::string, nanobind::dict>>;
// The groups, max_norm, client_state, description, factors, ignored, kept, restates
using CommitTuple =
    std::tuple<GroupTuples, double, nanobind::bytes, nanobind::bytes, std::vector<float>,
               std::vector<uint32_t>, std::vector<uint32_t>, bool>;
// tensors, factor, low, high
using EditTuple = std::tuple<std::vector<uint32_t>, float, float, float>;

// `rules` has one for each group. Raises for a dtype that it does not know.
JobSpec ToSpec(const std::vector<TensorTuple>& tensors, const std::vector<RuleTuple>& rules,
               const std::string& description = {},
               StatePrecision precision = StatePrecision::kFp32);
std::vector<Hyperparameters> ToGroups(const GroupTuples& groups);
Commit ToCommit(const CommitTuple& tuple);

void BindValues(nanobind::module_& module);

}  // namespace zerod::python
