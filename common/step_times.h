// The phases of a step, by the names that the status and the metrics show.
#pragma once

#include <array>
#include <utility>

#include "zerod/v1/admin.pb.h"

namespace zerod {

inline std::array<std::pair<const char*, double>, 6> SecondsByPhase(const v1::StepTimes& times) {
  return {{{"update", times.update_s()},
           {"compute", times.compute_s()},
           {"straggle", times.straggle_s()},
           {"measure", times.measure_s()},
           {"commit", times.commit_s()},
           {"other", times.other_s()}}};
}

}  // namespace zerod
