#include "collector/garbage.h"

#include <Python.h>
// Python.h must come before the standard headers.
#include <climits>

#include "core/process.h"
#include "hooks/patches.h"

namespace cudaviz::garbage {
namespace {

constexpr int64_t kLongestHoldNs = 100'000'000;

// A function of `gc`, under any name that the program has for it.
struct Function {
  PyCFunction *slot, plain;
};

PyObject *gc, *out_of_reach;
Function getter, setter;
// The program's thresholds, during a hold.
PyObject* usual;
int holders;
// 0 while there are none.
std::atomic<int64_t> held_since_ns{0};
std::atomic<bool> is_collection_asked_for{false};

void set_thresholds(PyObject* thresholds) { Py_XDECREF(setter.plain(gc, thresholds)); }

void raise_thresholds() {
  // Making the tuple could start a collection.
  bool was_enabled = PyGC_Disable();
  if (PyObject* now = getter.plain(gc, nullptr)) Py_XSETREF(usual, now);
  set_thresholds(out_of_reach);
  if (was_enabled) PyGC_Enable();
}

PyObject* get_usual(PyObject*, PyObject*) { return Py_NewRef(usual); }

PyObject* set_usual(PyObject*, PyObject* arguments) {
  set_thresholds(usual);
  PyObject *result = setter.plain(gc, arguments), *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  raise_thresholds();
  PyErr_Restore(type, error, traceback);
  return result;
}

Function function_of_gc(const char* name) {
  PyObject* function = PyObject_GetAttrString(gc, name);
  PyCFunction* slot = &definition_of(function).ml_meth;
  Py_DECREF(function);
  return {slot, *slot};
}

int collect_what_is_due(void*) {
  is_collection_asked_for = false;
  PyObject* counts =
      holders && PyGC_IsEnabled() ? PyObject_CallMethod(gc, "get_count", "") : nullptr;
  int count[3] = {}, threshold[3] = {};
  if (counts && PyArg_ParseTuple(counts, "iii", count, count + 1, count + 2) &&
      PyArg_ParseTuple(usual, "iii", threshold, threshold + 1, threshold + 2) && threshold[0] &&
      count[0] > threshold[0]) {
    Py_XDECREF(PyObject_CallMethod(gc, "collect", "i", count[1] > threshold[1]));
  }
  Py_XDECREF(counts);
  PyErr_Clear();
  return 0;
}

}  // namespace

void prepare() {
  gc = PyImport_ImportModule("gc");
  out_of_reach = Py_BuildValue("iii", INT_MAX, INT_MAX, INT_MAX);
  getter = function_of_gc("get_threshold");
  setter = function_of_gc("set_threshold");
}

void hold() {
  if (holders++) return;
  held_since_ns = steady_ns();
  raise_thresholds();
  *getter.slot = get_usual;
  *setter.slot = set_usual;
}

void release() {
  if (!holders || --holders) return;
  held_since_ns = 0;
  *getter.slot = getter.plain;
  *setter.slot = setter.plain;
  set_thresholds(usual);
}

void release_all() {
  holders = std::min(holders, 1);
  release();
}

bool ask_main_thread_if_overdue() {
  int64_t since_ns = held_since_ns;
  if (!since_ns || steady_ns() < since_ns + kLongestHoldNs) return false;
  if (is_collection_asked_for.exchange(true)) return false;
  if (!Py_AddPendingCall(collect_what_is_due, nullptr)) return true;
  return is_collection_asked_for = false;
}

}  // namespace cudaviz::garbage
