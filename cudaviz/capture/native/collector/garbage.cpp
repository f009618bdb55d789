#include "collector/garbage.h"

#include <Python.h>
// Python.h must come before the standard headers.
#include <array>
#include <climits>

#include "core/process.h"

namespace cudaviz::garbage {
namespace {

using Generations = std::array<int, 3>;

constexpr int kOutOfReach = INT_MAX - 7;
constexpr int64_t kLongestHoldNs = 100'000'000;

PyObject *get_threshold, *set_threshold, *get_count, *collect;
Generations usual;
int holders;
// 0 while there are none.
std::atomic<int64_t> held_since_ns{0};
std::atomic<bool> is_collection_asked_for{false};

// These calls make tuples, which could start a collection.
class NoCollection {
 public:
  ~NoCollection() {
    PyErr_Clear();
    if (was_enabled) PyGC_Enable();
  }
  const bool was_enabled = PyGC_Disable();
};

Generations read(PyObject* getter) {
  Generations values{};
  PyObject* tuple = PyObject_CallNoArgs(getter);
  if (tuple) PyArg_ParseTuple(tuple, "iii", &values[0], &values[1], &values[2]);
  Py_XDECREF(tuple);
  return values;
}

void set_thresholds(int young, int middle, int old) {
  Py_XDECREF(PyObject_CallFunction(set_threshold, "iii", young, middle, old));
}

int collect_what_is_due(void*) {
  is_collection_asked_for = false;
  if (!holders || !PyGC_IsEnabled()) return 0;
  Generations counts = read(get_count);
  if (usual[0] && counts[0] > usual[0]) {
    Py_XDECREF(PyObject_CallFunction(collect, "i", counts[1] > usual[1]));
  }
  PyErr_Clear();
  return 0;
}

}  // namespace

void prepare() {
  // Now, as the program may come to replace them.
  PyObject* gc = PyImport_ImportModule("gc");
  get_threshold = PyObject_GetAttrString(gc, "get_threshold");
  set_threshold = PyObject_GetAttrString(gc, "set_threshold");
  get_count = PyObject_GetAttrString(gc, "get_count");
  collect = PyObject_GetAttrString(gc, "collect");
}

void hold() {
  if (!holders++) held_since_ns = steady_ns();
  NoCollection guard;
  Generations now = read(get_threshold);
  for (size_t at = 0; at < now.size(); ++at) {
    if (now[at] != kOutOfReach) usual[at] = now[at];
  }
  set_thresholds(kOutOfReach, kOutOfReach, kOutOfReach);
}

void release() {
  if (!holders || --holders) return;
  held_since_ns = 0;
  NoCollection guard;
  // The program may have set some of its own meanwhile.
  Generations now = read(get_threshold);
  for (size_t at = 0; at < now.size(); ++at) {
    if (now[at] == kOutOfReach) now[at] = usual[at];
  }
  set_thresholds(now[0], now[1], now[2]);
}

void release_all() {
  holders = std::min(holders, 1);
  release();
}

void collect_on_main_thread_if_overdue() {
  int64_t since_ns = held_since_ns;
  if (!since_ns || steady_ns() < since_ns + kLongestHoldNs) return;
  if (!is_collection_asked_for.exchange(true) && Py_AddPendingCall(collect_what_is_due, nullptr)) {
    is_collection_asked_for = false;
  }
}

}  // namespace cudaviz::garbage
