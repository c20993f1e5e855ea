// Propagating absl::Status.
#pragma once

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define ZEROD_RETURN_IF_ERROR(expression)                     \
  do {                                                        \
    if (absl::Status status_ = (expression); !status_.ok()) { \
      return status_;                                         \
    }                                                         \
  } while (false)

#define ZEROD_JOIN_(a, b) a##b
#define ZEROD_JOIN(a, b) ZEROD_JOIN_(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ZEROD_ASSIGN_OR_RETURN(target, expression)   \
  auto ZEROD_JOIN(result_, __LINE__) = (expression); \
  if (!ZEROD_JOIN(result_, __LINE__).ok()) {         \
    return ZEROD_JOIN(result_, __LINE__).status();   \
  }                                                  \
  target = *std::move(ZEROD_JOIN(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace zerod {

// Returns a status whose message is the concatenation of the parts.
template <typename... Parts>
absl::Status Fail(absl::StatusCode code, const Parts&... parts) {
  return {code, absl::StrCat(parts...)};
}

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return Fail(absl::StatusCode::kInvalidArgument, parts...);
}

template <typename... Parts>
absl::Status Refused(const Parts&... parts) {
  return Fail(absl::StatusCode::kFailedPrecondition, parts...);
}

template <typename... Parts>
absl::Status Unavailable(const Parts&... parts) {
  return Fail(absl::StatusCode::kUnavailable, parts...);
}

// Returns the status with "context: " before its message.
inline absl::Status Annotate(const absl::Status& status, const std::string& context) {
  return status.ok() ? status : Fail(status.code(), context, ": ", status.message());
}

}  // namespace zerod
