#include "python/native/errors.h"

#include <nanobind/nanobind.h>

namespace zerod::python {
namespace {

namespace nb = nanobind;

const char* ExceptionName(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kPermissionDenied:
    case absl::StatusCode::kResourceExhausted:
    case absl::StatusCode::kUnauthenticated:
      return "ConfigError";
    case absl::StatusCode::kUnavailable:
      return "Unavailable";
    case absl::StatusCode::kDeadlineExceeded:
      return "StepTimeout";
    default:
      return "ZerodError";
  }
}

}  // namespace

void Raise(const absl::Status& status, const char* type) {
  const nb::object exception = nb::module_::import_("zerod.errors")
                                   .attr(type != nullptr ? type : ExceptionName(status.code()));
  // gRPC may have cut the message in the middle of a character.
  const nb::object text = nb::steal(PyUnicode_DecodeUTF8(
      status.message().data(), static_cast<Py_ssize_t>(status.message().size()), "replace"));
  PyErr_SetObject(exception.ptr(), text.ptr());
  throw nb::python_error();
}

}  // namespace zerod::python
