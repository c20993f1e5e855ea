// A zerod._base.device.Accelerator, as the client's Device.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "python/native/caller.h"
#include "python/native/views.h"
#include "zerod/device.h"

namespace zerod::python {

// On a CUDA GPU only Mark calls Python, to learn the current stream; on any other, every call does.
// It takes the GIL for that, so nobody may hold the GIL while waiting for the client.
// Exceptions on the caller's thread go to `caller`, which must outlive it.
std::shared_ptr<Device> MakeDevice(nanobind::handle accelerator, Place place, Caller& caller);

}  // namespace zerod::python
