// Notes the data of NumPy arrays as it is allocated and freed.
#pragma once

#include <pybind11/pybind11.h>

namespace cudaviz::numpy_hooks {

// `array_api` is NumPy's _ARRAY_API capsule.
void install(pybind11::capsule array_api);
void restore();

}  // namespace cudaviz::numpy_hooks
