#include "hooks/redirects.h"

#include <vector>

#include "core/process.h"
#include "hooks/patches.h"

namespace py = pybind11;

namespace cudaviz::redirects {
namespace {

PyObject* or_none(PyObject* object) { return object ? object : Py_None; }

// Plain C functions throughout: an exception must reach the user exactly as CuPy raised it.
template <class Hook>
PyObject* call_handler(typename Hook::Table::Entry& entry, PyObject* self, PyObject* args,
                       PyObject* kwargs) {
  static PyMethodDef definition = {
      "proceed",
      [](PyObject* address, PyObject* packed) -> PyObject* {
        PyObject *self, *args, *kwargs;
        if (!PyArg_ParseTuple(packed, "OO!O!", &self, &PyTuple_Type, &args, &PyDict_Type,
                              &kwargs)) {
          return nullptr;
        }
        auto* entry = static_cast<typename Hook::Table::Entry*>(PyLong_AsVoidPtr(address));
        return Hook::proceed(*entry, self, args, kwargs);
      },
      METH_VARARGS, nullptr};
  auto address = py::reinterpret_steal<py::object>(PyLong_FromVoidPtr(&entry));
  auto proceed = py::reinterpret_steal<py::object>(PyCFunction_New(&definition, address.ptr()));
  auto keywords = py::reinterpret_steal<py::object>(kwargs ? Py_NewRef(kwargs) : PyDict_New());
  if (!address || !proceed || !keywords) return nullptr;
  auto handler = py::reinterpret_borrow<py::object>(entry.hook.handler);
  return PyObject_CallFunctionObjArgs(handler.ptr(), proceed.ptr(), or_none(self), args,
                                      keywords.ptr(), nullptr);
}

struct CallHook {
  using Table = Patches<CallHook, PyObject*, PyObject*, PyObject*, PyObject*>;
  PyObject* handler;
  bool marks_user_kernels;

  template <class Entry>
  static PyObject* proceed(Entry& entry, PyObject* self, PyObject* args, PyObject* kwargs) {
    if (!entry.hook.marks_user_kernels) return entry.plain(self, args, kwargs);
    ScopedIncrement inside(this_thread().in_user_kernel);
    return entry.plain(self, args, kwargs);
  }

  template <class Entry>
  static PyObject* run(Entry& entry, PyObject* self, PyObject* args, PyObject* kwargs) {
    if (!entry.hook.handler) return proceed(entry, self, args, kwargs);
    return call_handler<CallHook>(entry, self, args, kwargs);
  }
};

struct FastMethodHook {
  using Table = FastMethodPatches<FastMethodHook>;
  PyObject* handler;

  template <class Entry>
  static PyObject* proceed(Entry& entry, PyObject* self, PyObject* args, PyObject* kwargs) {
    Py_ssize_t count = PyTuple_GET_SIZE(args);
    std::vector<PyObject*> values(&PyTuple_GET_ITEM(args, 0), &PyTuple_GET_ITEM(args, 0) + count);
    py::list names;
    for (auto [name, value] : py::reinterpret_borrow<py::dict>(kwargs)) {
      names.append(name);
      values.push_back(value.ptr());
    }
    py::tuple keywords(names);
    return entry.plain(self, values.data(), count, keywords.empty() ? nullptr : keywords.ptr());
  }

  template <class Entry>
  static PyObject* run(Entry& entry, PyObject* self, PyObject* const* values, Py_ssize_t count,
                       PyObject* names) {
    if (!entry.hook.handler) return entry.plain(self, values, count, names);
    py::tuple args(count);
    for (Py_ssize_t i = 0; i < count; ++i) args[i] = py::handle(values[i]);
    py::dict kwargs;
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); ++i) {
      kwargs[PyTuple_GET_ITEM(names, i)] = py::handle(values[count + i]);
    }
    return call_handler<FastMethodHook>(entry, self, args.ptr(), kwargs.ptr());
  }
};

// METH_NOARGS and METH_O.
struct SimpleMethodHook {
  using Table = Patches<SimpleMethodHook, PyObject*, PyObject*, PyObject*>;
  PyObject* handler;

  template <class Entry>
  static PyObject* proceed(Entry& entry, PyObject* self, PyObject* args, PyObject*) {
    return entry.plain(self, PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, 0) : nullptr);
  }

  template <class Entry>
  static PyObject* run(Entry& entry, PyObject* self, PyObject* argument) {
    if (!entry.hook.handler) return entry.plain(self, argument);
    py::tuple args = argument ? py::tuple(py::make_tuple(py::handle(argument))) : py::tuple();
    return call_handler<SimpleMethodHook>(entry, self, args.ptr(), nullptr);
  }
};

template <class Hook>
auto& set_handler(typename Hook::Table::Function* slot, py::object handler) {
  auto& entry = Hook::Table::apply(slot);
  Py_XSETREF(entry.hook.handler, handler.is_none() ? nullptr : handler.release().ptr());
  return entry;
}

template <class Hook>
void set_or_restore(typename Hook::Table::Function* slot, py::object handler) {
  auto& entry = set_handler<Hook>(slot, std::move(handler));
  if (!entry.hook.handler) Hook::Table::restore(entry);
}

ternaryfunc* call_slot(const py::type& type) {
  ternaryfunc* slot = &reinterpret_cast<PyTypeObject*>(type.ptr())->tp_call;
  if (!*slot) throw std::invalid_argument("instances of this type cannot be called");
  return slot;
}

void restore_if_idle(CallHook::Table::Entry& entry) {
  if (!entry.hook.handler && !entry.hook.marks_user_kernels) CallHook::Table::restore(entry);
}

}  // namespace

void set_call_handler(py::type type, py::object handler) {
  restore_if_idle(set_handler<CallHook>(call_slot(type), std::move(handler)));
}

void mark_user_kernels(py::type type, bool marked) {
  auto& entry = CallHook::Table::apply(call_slot(type));
  entry.hook.marks_user_kernels = marked;
  restore_if_idle(entry);
}

void set_method_handler(py::object function, py::object handler) {
  PyMethodDef& definition = definition_of(function.ptr());
  if (int convention = convention_of(definition);
      convention == METH_NOARGS || convention == METH_O) {
    return set_or_restore<SimpleMethodHook>(&definition.ml_meth, std::move(handler));
  }
  set_or_restore<FastMethodHook>(fast_method_slot(function.ptr()), std::move(handler));
}

}  // namespace cudaviz::redirects
