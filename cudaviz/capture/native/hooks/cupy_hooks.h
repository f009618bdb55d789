// Notes CuPy's allocations and frees on every thread, without changing what its allocators return.
//
// A pool's `malloc` gives the blocks. The constructors of the memory types give the segments
// behind them, or whole allocations where there is no pool. Their destructors give the frees.
// Everything here needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "core/records.h"

namespace cudaviz::cupy_hooks {

// `current_stream` is the capsule of a CuPy function that gives the thread's stream handle.
// `on_failure(error, requested_bytes, pool)` hears of every request that raised.
void configure(pybind11::type base_memory, pybind11::capsule current_stream, bool takes_device,
               pybind11::object on_failure);

void watch_pool(pybind11::object malloc_method, Pool pool);
// `alone` is the pool that an instance counts under when no pool made it; none if it then only
// wraps memory of someone else's.
void watch_constructor(pybind11::type type, std::optional<Pool> alone, bool calls_driver);
void watch_destructor(pybind11::type type, bool calls_driver);
void restore();

// A pass-through for an allocator that is not CuPy's own. Its `__self__` is the allocator.
pybind11::object watched_allocator(pybind11::object allocator);
bool is_watched_allocator(pybind11::handle allocator);

// What the calling thread last asked for, which `on_failure` may want to know.
Contents latest_request();

// For a block that is given back while its object lives on.
void note_free(pybind11::handle memory);

// `handler(allocate, size)` takes over each pool request, so that checks can pad it.
void set_padding_handler(pybind11::object handler);

}  // namespace cudaviz::cupy_hooks
