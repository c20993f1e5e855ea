// Whole lives of a cluster, from which cluster_fuzzer starts.
#pragma once

#include <vector>

#include "tests/cpp/fuzz/fuzzer.h"

namespace zerod::fuzz {

std::vector<Target::Seed> ClusterSeeds();

}  // namespace zerod::fuzz
