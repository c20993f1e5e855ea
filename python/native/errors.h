// The one conversion from absl::Status to Python's exceptions.
#pragma once

#include "absl/status/status.h"

namespace zerod::python {

// Needs the GIL. `status` must not be OK.
// `type` names a class of zerod.errors; without it, the code picks one.
[[noreturn]] void Raise(const absl::Status& status, const char* type = nullptr);

inline constexpr char kCheckpointError[] = "CheckpointError";

}  // namespace zerod::python
