// Replaces function pointers in extension types and built-in functions, which Python cannot patch.
#pragma once

#include <Python.h>

#include <array>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace cudaviz {

// Slots of one signature. `Hook` decides what happens: `static Result run(Entry&, Arguments...)`.
//
// A slot keeps its entry for good, so a call still under way when it is restored stays valid.
// Everything here needs the GIL.
template <class Hook, class Result, class... Arguments>
class Patches {
 public:
  using Function = Result (*)(Arguments...);

  struct Entry {
    Function* slot;
    Function plain;
    bool applied;
    Hook hook;
  };

  static Entry& apply(Function* slot) {
    for (size_t index = 0; index < kCapacity; ++index) {
      Entry& entry = entries[index];
      if (entry.slot && entry.slot != slot) continue;
      if (!entry.applied) {
        entry.slot = slot;
        entry.plain = std::exchange(*slot, trampolines[index]);
        entry.applied = true;
      }
      return entry;
    }
    throw std::length_error("cudaviz cannot patch any more functions");
  }

  // If another tool has since wrapped the slot, it still calls through ours.
  static void restore(Entry& entry) {
    if (!entry.applied || *entry.slot != trampolines[&entry - entries.data()]) return;
    *entry.slot = entry.plain;
    entry.applied = false;
  }

  static void restore_all() {
    for (Entry& entry : entries) restore(entry);
  }

 private:
  static constexpr size_t kCapacity = 64;

  template <size_t index>
  static Result trampoline(Arguments... arguments) {
    return Hook::run(entries[index], arguments...);
  }

  template <size_t... indices>
  static constexpr std::array<Function, kCapacity> make(std::index_sequence<indices...>) {
    return {trampoline<indices>...};
  }

  static inline std::array<Entry, kCapacity> entries{};
  static inline const std::array<Function, kCapacity> trampolines =
      make(std::make_index_sequence<kCapacity>());
};

using FastMethod = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*);

template <class Hook>
using FastMethodPatches =
    Patches<Hook, PyObject*, PyObject*, PyObject* const*, Py_ssize_t, PyObject*>;

// The definition behind a built-in function or method. Every bound copy of it calls through this.
inline PyMethodDef& definition_of(PyObject* function) {
  if (PyObject_TypeCheck(function, &PyMethodDescr_Type)) {
    return *reinterpret_cast<PyMethodDescrObject*>(function)->d_method;
  }
  // Cython's own function type starts with the same fields.
  std::string_view type = Py_TYPE(function)->tp_name;
  if (PyCFunction_Check(function) || type.find("cython_function_or_method") != type.npos) {
    return *reinterpret_cast<PyCFunctionObject*>(function)->m_ml;
  }
  throw std::invalid_argument("not a built-in function or method");
}

inline int convention_of(const PyMethodDef& definition) {
  return definition.ml_flags & ~(METH_CLASS | METH_STATIC | METH_COEXIST);
}

inline FastMethod* fast_method_slot(PyObject* function) {
  PyMethodDef& definition = definition_of(function);
  if (convention_of(definition) != (METH_FASTCALL | METH_KEYWORDS)) {
    throw std::invalid_argument(std::string(definition.ml_name) +
                                " has a calling convention that cudaviz does not know");
  }
  return reinterpret_cast<FastMethod*>(&definition.ml_meth);
}

}  // namespace cudaviz
