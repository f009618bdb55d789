#pragma once

#include <pybind11/pybind11.h>

namespace cudaviz {

void bind_collector(pybind11::module_& module);

}  // namespace cudaviz
