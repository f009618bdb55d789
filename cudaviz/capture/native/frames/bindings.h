// Rows on their way from Python, and back.
#pragma once

#include <pybind11/pybind11.h>

#include "frames/packing.h"

namespace cudaviz {

void bind_frames(pybind11::module_& module);

// From a list of dicts for each frame. Throws for an unknown name, or a value of another type.
Batch batch_from(const pybind11::dict& rows_by_frame);

inline Rows as_rows(Batch batch) { return {{}, std::move(batch)}; }

}  // namespace cudaviz
