// The one conversion from absl::Status to Python's exceptions.
#pragma once

#include "absl/status/status.h"

namespace zerod::python {

// Needs the GIL. `status` must not be OK.
[[noreturn]] void Raise(const absl::Status& status);

}  // namespace zerod::python
