// What CuPy's arrays tell of their blocks: their shapes, and when their addresses are handed out.
// Everything here needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include "core/records.h"

namespace cudaviz::cupy_arrays {

// `sample` is an array with a few axes, from which the layout of all is learnt.
void install(pybind11::object sample);
void restore();

// What the calling thread asks for `bytes` for. It must not have let go of the GIL since it began.
Contents requested(int64_t bytes);

}  // namespace cudaviz::cupy_arrays
