#include "hooks/cupy_arrays.h"

#include <pybind11/stl.h>

#include "core/array_types.h"
#include "core/live_memory.h"
#include "core/python_frames.h"
#include "core/stacks.h"
#include "hooks/patches.h"

namespace py = pybind11;

namespace cudaviz::cupy_arrays {
namespace {

// The start of a std::vector.
struct Shape {
  const Py_ssize_t *begin, *end;
};

// Offsets in an array. Its attributes would cost as much as all the rest of a recorded allocation.
struct Layout {
  size_t shape, dtype, data;
} layout;

array_types::Newest newest;
getter plain_address;

template <class Value>
const Value& field(PyObject* object, size_t offset) {
  return *reinterpret_cast<const Value*>(reinterpret_cast<const char*>(object) + offset);
}

Layout layout_of(const py::object& sample) {
  auto lengths = sample.attr("shape").cast<std::vector<Py_ssize_t>>();
  size_t bytes = lengths.size() * sizeof(Py_ssize_t), end = Py_TYPE(sample.ptr())->tp_basicsize;
  Layout found{};
  for (size_t at = sizeof(PyObject); at + sizeof(Shape) <= end; at += sizeof(void*)) {
    if (field<PyObject*>(sample.ptr(), at) == sample.attr("dtype").ptr()) found.dtype = at;
    if (field<PyObject*>(sample.ptr(), at) == sample.attr("data").ptr()) found.data = at;
    // The shape's end and the start of the next vector can look like a vector too.
    if (found.shape) continue;
    const Shape& shape = field<Shape>(sample.ptr(), at);
    bool is_vector =
        reinterpret_cast<uintptr_t>(shape.end) == reinterpret_cast<uintptr_t>(shape.begin) + bytes;
    if (is_vector && std::equal(lengths.begin(), lengths.end(), shape.begin)) found.shape = at;
  }
  if (!found.shape || !found.dtype || !found.data) {
    throw std::invalid_argument("its arrays have a layout that cudaviz does not know");
  }
  return found;
}

getter* getter_of(const py::type& type, const char* name) {
  py::object descriptor = type.attr("__dict__")[name];
  if (!PyObject_TypeCheck(descriptor.ptr(), &PyGetSetDescr_Type)) {
    throw std::invalid_argument(std::string("its `") + name + "` is not a native attribute");
  }
  return &reinterpret_cast<PyGetSetDescrObject*>(descriptor.ptr())->d_getset->get;
}

struct NewHook {
  using Table = Patches<NewHook, PyObject*, PyTypeObject*, PyObject*, PyObject*>;

  template <class Entry>
  static PyObject* run(Entry& entry, PyTypeObject* type, PyObject* args, PyObject* kwargs) {
    return newest.made(entry.plain(type, args, kwargs));
  }
};

struct DeallocHook {
  using Table = Patches<DeallocHook, void, PyObject*>;

  template <class Entry>
  static void run(Entry& entry, PyObject* array) {
    newest.destroyed(array);
    entry.plain(array);
  }
};

std::string_view module_of(_PyInterpreterFrame* frame) {
  static PyObject* key = PyUnicode_InternFromString("__name__");
  PyObject* name = PyDict_GetItem(frame->f_globals, key);
  if (!name || !PyUnicode_Check(name) || !PyUnicode_IS_ASCII(name)) return {};
  return static_cast<const char*>(PyUnicode_DATA(name));
}

// CuPy reads an address only to give it to a launch or a copy, where it is seen. NCCL may not.
bool is_read_by_cupy_or_cudaviz() {
  for (auto* frame = innermost_frame(); frame; frame = frame->previous) {
    if (_PyFrame_IsIncomplete(frame)) continue;
    std::string_view module = module_of(frame), package = module.substr(0, module.find('.'));
    // It works for its caller, which for an FFT of CuPy 14.3 is CuPy.
    if (package == "nvmath") continue;
    if (package == "cupyx") return module.find("distributed") == module.npos;
    return package == "cupy" || package == "cudaviz";
  }
  return false;
}

void note_address(PyObject* pointer) {
  if (!recording || this_thread().quiet || is_read_by_cupy_or_cudaviz()) return;
  auto address = py::reinterpret_steal<py::object>(plain_address(pointer, nullptr));
  if (!address) return PyErr_Clear();
  OperandRecord use;
  use.time_ns = now_ns();
  use.kind = OperandKind::address;
  use.stack = stacks::current().id;
  live_memory::note_operands({{PyLong_AsSsize_t(address.ptr()), kUnknown}}, use);
}

void note_export(PyObject* array) {
  PyObject* pointer = layout.data ? field<PyObject*>(array, layout.data) : Py_None;
  if (pointer != Py_None) note_address(pointer);
}

struct AttributeHook {
  using Table = Patches<AttributeHook, PyObject*, PyObject*, void*>;
  void (*note)(PyObject*);

  template <class Entry>
  static PyObject* run(Entry& entry, PyObject* self, void* closure) {
    entry.hook.note(self);
    return entry.plain(self, closure);
  }
};

struct DlpackHook {
  using Table = FastMethodPatches<DlpackHook>;

  template <class Entry>
  static PyObject* run(Entry& entry, PyObject* self, PyObject* const* values, Py_ssize_t count,
                       PyObject* names) {
    note_export(self);
    return entry.plain(self, values, count, names);
  }
};

}  // namespace

void install(py::object sample) {
  layout = layout_of(sample);
  py::type base = py::type::of(sample).attr("__base__");
  auto& address = AttributeHook::Table::apply(getter_of(py::type::of(sample.attr("data")), "ptr"));
  plain_address = address.plain;
  address.hook = {note_address};
  AttributeHook::Table::apply(getter_of(base, "__cuda_array_interface__")).hook = {note_export};
  DlpackHook::Table::apply(fast_method_slot(base.attr("__dlpack__").ptr()));
  auto* slots = reinterpret_cast<PyTypeObject*>(base.ptr());
  newest.forget();
  DeallocHook::Table::apply(&slots->tp_dealloc);
  NewHook::Table::apply(&slots->tp_new);
}

void restore() {
  NewHook::Table::restore_all();
  DeallocHook::Table::restore_all();
  AttributeHook::Table::restore_all();
  DlpackHook::Table::restore_all();
  layout = {};
}

HOT Contents requested(int64_t bytes) {
  if (!layout.shape) return {};
  PyObject* array = newest.of_this_thread();
  if (!array || field<PyObject*>(array, layout.data) != Py_None) return {0, true};
  PyObject* dtype = field<PyObject*>(array, layout.dtype);
  if (dtype == Py_None) return {};
  const Shape& shape = field<Shape>(array, layout.shape);
  return {array_types::intern(shape.begin, shape.end - shape.begin, dtype, bytes), false};
}

}  // namespace cudaviz::cupy_arrays
