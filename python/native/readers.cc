// zerod::Snapshot and zerod::Save for Python.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/checkpoint/names.h"
#include "python/native/caller.h"
#include "python/native/parts.h"
#include "python/native/views.h"
#include "zerod/checkpoint.h"
#include "zerod/snapshot.h"

namespace zerod::python {
namespace {

using namespace nb::literals;

struct PySnapshot : Caller {
  PySnapshot(const std::string& address, const std::string& job, Transport transport,
             double timeout_s, const Credentials& credentials, bool masters)
      : Caller("the snapshot"), snapshot(Get([&] {
          return Snapshot::Open({address, job, transport, timeout_s, SignalCheck(), credentials},
                                masters);
        })) {}

  const std::unique_ptr<Snapshot> snapshot;
};

nb::list Tensors(const PySnapshot& self) {
  nb::list tensors;
  for (const TensorSpec& tensor : self.snapshot->spec().tensors) {
    tensors.append(
        nb::make_tuple(tensor.name, tensor.aliases, tensor.kind, Name(tensor.dtype), tensor.shape));
  }
  return tensors;
}

std::optional<std::string> Wait(Save& save, double timeout_s) {
  absl::StatusOr<std::optional<std::string>> path;
  {
    const nb::gil_scoped_release unlocked;
    path = save.Wait(timeout_s);
  }
  if (!path.ok()) Raise(path.status(), kCheckpointError);
  return *std::move(path);
}

void PutEdit(Save& save, const HostArray& array) {
  const std::span values(static_cast<const std::byte*>(array.data()), array.nbytes());
  Caller caller("the save");
  caller.Run([&] { return save.PutEdit(values, caller.SignalCheck()); }, kCheckpointError);
}

}  // namespace

void BindReaders(nb::module_& module) {
  module.def("without_wrappers", checkpoint::WithoutWrappers);
  nb::class_<PySnapshot>(module, "Snapshot")
      .def(nb::init<const std::string&, const std::string&, Transport, double, const Credentials&,
                    bool>())
      .def_prop_ro("step", [](const PySnapshot& self) { return self.snapshot->step(); })
      .def_prop_ro("tensors", Tensors)
      .def(
          "fetch",
          [](PySnapshot& self, const Arrays& arrays) {
            const std::vector<View> views = Views(arrays);
            self.Run([&] { return self.snapshot->Fetch(views); });
          },
          "arrays"_a.noconvert());
  nb::class_<Save>(module, "Save")
      .def("wanted_edits", &Save::WantedEdits)
      .def("put_edit", PutEdit, "array"_a.noconvert())
      .def("wait", Wait)
      .def("headway", [](const Save& self) {
        const Headway headway = self.headway();
        return std::tuple(headway.path, headway.done_bytes, headway.total_bytes);
      });
}

}  // namespace zerod::python
