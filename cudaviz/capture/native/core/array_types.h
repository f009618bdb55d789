// The shape and dtype of the array that a block is asked for. What takes an object needs the GIL.
#pragma once

#include <Python.h>

#include <cstdint>
#include <string_view>

#include "core/process.h"

namespace cudaviz::array_types {

// The id among `names` of a text such as "(512, 64) float32", or 0 if there is no room for it.
// `dtype` is NumPy's, and `bytes` is the whole array's.
uint32_t intern(const Py_ssize_t* shape, size_t axes, PyObject* dtype, int64_t bytes);
uint32_t intern(const Py_ssize_t* shape, size_t axes, std::string_view dtype, int64_t bytes);

// CuPy and NumPy give a new array its shape, and then ask for its memory, with the GIL held
// throughout. So the array that a request is for, if any, is the newest one.
class Newest {
 public:
  PyObject* made(PyObject* array) {
    thread_ = this_thread().id;
    return array_ = array;
  }

  void destroyed(PyObject* array) {
    if (array == array_) forget();
  }

  void forget() { array_ = nullptr; }
  PyObject* of_this_thread() const { return thread_ == this_thread().id ? array_ : nullptr; }

 private:
  PyObject* array_ = nullptr;
  int32_t thread_ = 0;
};

}  // namespace cudaviz::array_types
