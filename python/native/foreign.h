// A checkpoint that Python code reads. _native.pyi describes that code, as `Foreign`.
#pragma once

#include <nanobind/nanobind.h>

#include "python/native/caller.h"
#include "python/native/values.h"
#include "python/native/views.h"
#include "zerod/checkpoint.h"

namespace zerod::python {

// Made and destroyed under the GIL.
class PyForeign final : public ForeignCheckpoint {
 public:
  PyForeign(nb::handle reader, Caller& caller) : reader_(reader), caller_(caller) {}

  absl::StatusOr<Contents> Open() override {
    Contents contents;
    ZEROD_RETURN_IF_ERROR(Ask([&] {
      const nb::object found = reader_.attr("open")();
      const auto get = [&]<typename T>(const char* name, T& out) {
        out = nb::cast<T>(found.attr(name));
      };
      get("path", contents.path);
      get("update_counts", contents.update_counts);
      get("has_values", contents.has_values);
      get("step", contents.progress.step);
      get("skipped_steps", contents.progress.skipped_steps);
      get("warnings", contents.warnings);
      contents.spec = ToSpec(nb::cast<std::vector<TensorTuple>>(found.attr("tensors")),
                             {nb::cast<RuleTuple>(found.attr("rule"))});
      contents.progress.client_state = FromBytes(nb::cast<nb::bytes>(found.attr("client_state")));
      contents.user_state = FromBytes(nb::cast<nb::bytes>(found.attr("user_state")));
    }));
    return contents;
  }

  absl::StatusOr<std::span<const std::byte>> Read(uint32_t tensor,
                                                  const std::string& slot) override {
    ZEROD_RETURN_IF_ERROR(Ask([&] {
      current_ = {};
      current_ = nb::cast<HostArray>(reader_.attr("read")(tensor, slot), /*convert=*/false);
    }));
    return std::span(static_cast<const std::byte*>(current_.data()), current_.nbytes());
  }

 private:
  // An Exception fails the load, for every member. Anything else, such as Ctrl-C, interrupts it.
  template <typename Code>
  absl::Status Ask(const Code& code) {
    absl::Status failure;
    ZEROD_RETURN_IF_ERROR(caller_.InPython([&] {
      try {
        code();
      } catch (const nb::python_error& error) {
        if (!error.matches(PyExc_Exception)) throw;
        failure = Fail(error.matches(PyExc_TimeoutError) ? absl::StatusCode::kDeadlineExceeded
                                                         : absl::StatusCode::kDataLoss,
                       nb::str(error.value()).c_str());
      } catch (const nb::cast_error&) {
        failure = absl::DataLossError("the checkpoint holds a value of the wrong type");
      }
    }));
    return failure;
  }

  const nb::handle reader_;
  Caller& caller_;
  HostArray current_;
};

}  // namespace zerod::python
