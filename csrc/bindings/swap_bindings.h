#pragma once

#include <pybind11/pybind11.h>

namespace scrimp::bindings {

// Fills `module` with what `swap` in python/scrimp/_C.pyi describes.
void bind_swap(pybind11::module_ module);

}  // namespace scrimp::bindings
