// Tensors from Python, through DLPack.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "zerod/job.h"

namespace zerod::python {

// Never converted: a copy would take a fetch's values and throw them away.
using Array = nanobind::ndarray<nanobind::c_contig, nanobind::device::cpu>;
// With their tensors' ids.
using Arrays = std::vector<std::pair<uint32_t, Array>>;

std::vector<View> Views(const Arrays& arrays);
std::vector<ConstView> ConstViews(const Arrays& arrays);

}  // namespace zerod::python
