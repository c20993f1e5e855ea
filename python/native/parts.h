// The parts of zerod._native that have files of their own.
#pragma once

#include <nanobind/nanobind.h>

namespace zerod::python {

void BindCredentials(nanobind::module_& module);
void BindReaders(nanobind::module_& module);
void BindSizes(nanobind::module_& module);
void BindStorage(nanobind::module_& module);

}  // namespace zerod::python
