// Sends calls of CuPy's compiled functions to Python, for what is rare or opt-in.
#pragma once

#include <pybind11/pybind11.h>

namespace cudaviz::redirects {

// A handler is called as `handler(proceed, self, args, kwargs)`. None takes it away.
void set_call_handler(pybind11::type type, pybind11::object handler);
void set_method_handler(pybind11::object function, pybind11::object handler);

// Launches made inside a call of an instance of `type` count as the user's own kernels.
void mark_user_kernels(pybind11::type type, bool marked);

}  // namespace cudaviz::redirects
