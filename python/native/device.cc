#include "python/native/device.h"

#include <nanobind/stl/optional.h>

#include <chrono>
#include <thread>

#include "client/cuda_device.h"

namespace zerod::python {
namespace {

// A reference that any thread may drop.
using Shared = std::shared_ptr<PyObject>;

Shared Keep(nb::object object) {
  return {object.release().ptr(), [](PyObject* last) {
            const nb::gil_scoped_acquire locked;
            Py_DECREF(last);
          }};
}

absl::Status ToStatus(const nb::python_error& error) {
  const std::string text = nb::str(error.value()).c_str();
  return absl::InternalError(text.substr(0, text.find('\n')));
}

// Runs Python code on one of the client's own threads, where there is nobody to raise to.
template <typename Code>
absl::Status Catching(const Code& code) {
  const nb::gil_scoped_acquire locked;
  try {
    code();
    return absl::OkStatus();
  } catch (const nb::python_error& error) {
    return ToStatus(error);
  }
}

Device::Event ToEvent(nb::object query) {
  return [query = Keep(std::move(query))]() -> absl::StatusOr<bool> {
    bool done = false;
    ZEROD_RETURN_IF_ERROR(Catching([&] { done = nb::handle(query.get())().is(Py_True); }));
    // Without a pause, the threads that compute would hardly get the GIL.
    if (!done) std::this_thread::sleep_for(std::chrono::microseconds(20));
    return done;
  };
}

nb::object ToCapsule(const std::byte* start, size_t bytes, Place place) {
  const nb::ndarray<> array(const_cast<std::byte*>(start), {bytes}, nb::handle(), {},
                            nb::dtype<uint8_t>(), place.first, place.second);
  return nb::cast(array, nb::rv_policy::reference);
}

// For a GPU that zerod's CUDA code cannot use, as under ROCm. Every call needs the GIL.
class PythonDevice final : public Device {
 public:
  PythonDevice(nb::handle accelerator, Place place, Caller& caller)
      : accelerator_(Keep(nb::borrow(accelerator))), place_(std::move(place)), caller_(caller) {}

  absl::StatusOr<Event> Mark() override {
    Event event;
    absl::Status failure;
    ZEROD_RETURN_IF_ERROR(caller_.InPython([&] {
      try {
        event = ToEvent(Method("mark")());
      } catch (const nb::python_error& error) {
        // A device that has failed does so again. Any other error is a signal handler's.
        if (!error.matches(PyExc_RuntimeError) || Catching([&] { Method("mark")(); }).ok()) throw;
        failure = ToStatus(error);
      }
    }));
    ZEROD_RETURN_IF_ERROR(failure);
    return event;
  }

  absl::StatusOr<Event> StartCopies(Direction direction, std::span<const Copy> copies) override {
    const bool to_device = direction == Direction::kToDevice;
    const Place host(nb::device::cpu::value, 0);
    Event event;
    ZEROD_RETURN_IF_ERROR(Catching([&] {
      nb::list pairs;
      for (const auto& [to, from, bytes] : copies) {
        pairs.append(nb::make_tuple(ToCapsule(to, bytes, to_device ? place_ : host),
                                    ToCapsule(from, bytes, to_device ? host : place_)));
      }
      event = ToEvent(Method("start_copies")(to_device, pairs));
    }));
    return event;
  }

  absl::StatusOr<std::shared_ptr<void>> Pin(std::span<std::byte> host) override {
    std::shared_ptr<void> pinned;
    // No Python code runs between pinning and taking ownership, so no signal can come between.
    ZEROD_RETURN_IF_ERROR(caller_.InPython([&] {
      const nb::object calls =
          Method("pinning")(reinterpret_cast<uintptr_t>(host.data()), host.size());
      if (nb::cast<int>(nb::int_(calls[0]())) != 0) return void(Method("clear_error")());
      pinned = {host.data(), [unpin = Keep(calls[1])](void*) {
                  Catching([&] { nb::handle(unpin.get())(); }).IgnoreError();
                }};
    }));
    return pinned;
  }

 private:
  nb::object Method(const char* name) const { return nb::handle(accelerator_.get()).attr(name); }

  const Shared accelerator_;
  const Place place_;
  Caller& caller_;
};

}  // namespace

std::shared_ptr<Device> MakeDevice(nb::handle accelerator, Place place, Caller& caller) {
  const auto ordinal = nb::cast<std::optional<int>>(accelerator.attr("cuda_ordinal"));
  if (!ordinal) return std::make_shared<PythonDevice>(accelerator, std::move(place), caller);
  const auto current_stream = [ask = Keep(accelerator.attr("stream_handle")),
                               &caller]() -> absl::StatusOr<void*> {
    void* stream = nullptr;
    ZEROD_RETURN_IF_ERROR(
        caller.InPython([&] { stream = PyLong_AsVoidPtr(nb::handle(ask.get())().ptr()); }));
    return stream;
  };
  return OrRaise(client::MakeCudaDevice({*ordinal}, current_stream));
}

}  // namespace zerod::python
