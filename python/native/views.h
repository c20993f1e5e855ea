// Tensors from Python, through DLPack.
#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "zerod/job.h"

namespace zerod::python {

// Never converted: a copy would take a fetch's values and throw them away.
using Array = nanobind::ndarray<nanobind::c_contig>;
using HostArray = nanobind::ndarray<nanobind::c_contig, nanobind::device::cpu>;
// A tensor's id; or that, and the first and the number of some of its chunks; or that, and the
// offset and the extent of a box.
using Target = std::variant<uint32_t, std::tuple<uint32_t, int64_t, int64_t>,
                            std::tuple<uint32_t, std::vector<int64_t>, std::vector<int64_t>>>;
using Arrays = std::vector<std::pair<Target, Array>>;

// A DLPack device type and number.
using Place = std::pair<int, int>;

// Raises for an array that is neither in main memory nor on `device`.
std::vector<View> Views(const Arrays& arrays, const std::optional<Place>& device = std::nullopt);
std::vector<ConstView> ConstViews(const Arrays& arrays, const std::optional<Place>& device);

}  // namespace zerod::python
