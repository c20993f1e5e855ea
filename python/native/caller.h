// How Python calls into the client, and the client back into Python.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>

#include "common/status.h"
#include "python/native/errors.h"

namespace zerod::python {

namespace nb = nanobind;

// Calls run without the GIL. Python code that they call back, signal handlers included, may raise:
// the call is then cancelled, and the exception goes on from there.
class Caller {
 public:
  // `what` is the object that is called, as a user knows it.
  explicit Caller(const char* what) : what_(what) {}
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;

  // For the client's `interrupted`.
  std::function<bool()> SignalCheck() {
    return [this] {
      return !InPython([] {
                if (PyErr_CheckSignals() != 0) throw nb::python_error();
              }).ok();
    };
  }

  template <typename Call>
  void Run(const Call& call, const char* error_type = nullptr) {
    if (std::exchange(busy_, true)) {
      Raise(Fail(absl::StatusCode::kAborted, what_,
                 " is busy; use it from one thread, and not from a signal handler"));
    }
    absl::Status status;
    {
      const nb::gil_scoped_release unlocked;
      status = call();
    }
    busy_ = false;
    if (raised_) std::rethrow_exception(std::exchange(raised_, nullptr));
    if (!status.ok()) Raise(status, error_type);
  }

  template <typename Call>
  typename std::invoke_result_t<Call>::value_type Get(const Call& call,
                                                      const char* error_type = nullptr) {
    std::invoke_result_t<Call> result;
    Run([&] { return (result = call()).status(); }, error_type);
    return *std::move(result);
  }

  template <typename Code>
  absl::Status InPython(const Code& code) {
    const nb::gil_scoped_acquire locked;
    try {
      if (!raised_) code();
    } catch (...) {
      raised_ = std::current_exception();
    }
    return raised_ ? absl::CancelledError("interrupted") : absl::OkStatus();
  }

 private:
  const char* const what_;
  bool busy_ = false;  // guarded by the GIL
  std::exception_ptr raised_;
};

inline nb::bytes ToBytes(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }
inline std::string FromBytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

}  // namespace zerod::python
