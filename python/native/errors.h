// The one conversion from absl::Status to Python's exceptions.
#pragma once

#include "absl/status/statusor.h"

namespace zerod::python {

// Needs the GIL. `status` must not be OK.
// `type` names a class of zerod.errors; without it, the code picks one.
[[noreturn]] void Raise(const absl::Status& status, const char* type = nullptr);

template <typename T>
T OrRaise(absl::StatusOr<T> value) {
  if (!value.ok()) Raise(value.status());
  return *std::move(value);
}

inline constexpr char kCheckpointError[] = "CheckpointError";

}  // namespace zerod::python
