// Tensors from Python, through DLPack.
#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include <cstdint>
#include <string>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "zerod/job.h"

namespace zerod::python {

// Never converted: a copy would take a fetch's values and throw them away.
using Array = nanobind::ndarray<nanobind::c_contig, nanobind::device::cpu>;
// A tensor's id; or that, and the first and the number of some of its chunks.
using Target = std::variant<uint32_t, std::tuple<uint32_t, int64_t, int64_t>>;
using Arrays = std::vector<std::pair<Target, Array>>;

std::vector<View> Views(const Arrays& arrays);
std::vector<ConstView> ConstViews(const Arrays& arrays);

}  // namespace zerod::python
