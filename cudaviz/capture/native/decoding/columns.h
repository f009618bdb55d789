// One field of many records as Arrow's buffers.
//
// NumPy and Arrow could do all this, but give up the GIL at every step. Each such handover stalls
// the user's thread, and costs the recorder 5 ms when that thread is busy with Python.
#pragma once

#include <pybind11/numpy.h>

#include <optional>
#include <unordered_map>
#include <vector>

namespace cudaviz::columns {

// `field` is always a one-dimensional array of integers or booleans, with any stride.

// (validity, values, null count), with `bits` of 1, 32 or 64. `blank` stands for null.
pybind11::tuple plain(pybind11::array field, int bits, std::optional<int64_t> blank);
// The same for 32-bit codes, where a negative code is null.
pybind11::tuple recoded(pybind11::array field, const std::unordered_map<int64_t, int32_t>& codes);

std::vector<int64_t> distinct(pybind11::array field);
// The records whose `field` lies from `low` to `high`.
pybind11::array rows_between(pybind11::array records, pybind11::array field, int64_t low,
                             int64_t high);

}  // namespace cudaviz::columns
