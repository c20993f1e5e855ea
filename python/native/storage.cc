// client::StorageCall for Python, whose own threads do the work.
#include "client/storage.h"

#include <nanobind/stl/string.h>

#include "client/reading.h"
#include "python/native/caller.h"
#include "python/native/parts.h"

namespace zerod::python {

void BindStorage(nb::module_& module) {
  using client::StorageCall;
  static constexpr char kError[] = "StorageTimeout";
  module.def("admit_to_storage", [](const std::string& directory) {
    Caller("the storage").Run([&] { return client::AdmitToStorage(directory); }, kError);
  });
  const auto construct = [](StorageCall* self, const std::string& directory, double timeout_s) {
    new (self) StorageCall(directory, absl::Seconds(timeout_s));
  };
  nb::class_<StorageCall>(module, "StorageCall")
      .def("__init__", construct)
      .def("begin", &StorageCall::Begin)
      .def("end", &StorageCall::End)
      .def("wait", [](StorageCall& self) {
        Caller caller("the storage");
        const auto check = [&] { return client::CheckInterrupt(caller.SignalCheck()); };
        caller.Run([&] { return self.Await(check); }, kError);
      });
}

}  // namespace zerod::python
