// Notes the blocks and segments of PyTorch's caching allocator, on every thread and with no Python.
//
// The allocator reports each change to PyTorch's profiler, whether or not one runs, and those calls
// go through its import table. Everything here needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

namespace cudaviz::torch_hooks {

// Returns false, with nothing changed, if this release does not report as others do.
bool watch_allocator();
// Lets blocks have their tensor's shape, where this release makes tensors as others do.
void watch_tensors();
// While `run_backward` runs, the events of the autograd threads have its caller's stack.
void watch_backward(pybind11::object run_backward);
void restore();

}  // namespace cudaviz::torch_hooks
