#include "hooks/cupy_hooks.h"

#include "core/backlog.h"
#include "core/live_memory.h"
#include "core/process.h"
#include "core/requests.h"
#include "core/stacks.h"
#include "cuda/handles.h"
#include "hooks/cupy_arrays.h"
#include "hooks/patches.h"

namespace py = pybind11;

namespace cudaviz::cupy_hooks {
namespace {

const Pool kCupy = live_memory::pool_id("cupy"), kAsync = live_memory::pool_id("async"),
           kCustom = live_memory::pool_id("custom"), kPinned = live_memory::pool_id("pinned");

// cupy.cuda.memory.BaseMemory. `configure` checks the layout.
struct BaseMemory {
  PyObject_HEAD intptr_t ptr;
  size_t size;
  int device_id;
};

struct Config {
  PyTypeObject* base_memory;
  void* current_stream;
  bool takes_device;
  PyObject* on_failure;
  PyObject* padding_handler;
} config;

// The request that the calling thread is serving.
struct Request {
  int depth;
  Pool pool;
  // How many blocks the thread had been given when the pool was asked.
  int64_t blocks_before;
  bool padding;
  int64_t unpadded_bytes;
  Contents contents;
};
thread_local Request request;

// At once, as the allocator may let other threads make arrays. Pinned memory is never CuPy's array.
void begin_request(Request& current, Pool pool, int64_t bytes) {
  if (current.depth || current.padding) return;
  current.contents = pool == kPinned ? Contents{} : cupy_arrays::requested(bytes);
}

uintptr_t owner(PyObject* memory) { return reinterpret_cast<uintptr_t>(memory); }

py::object attribute(PyObject* object, PyObject* name) {
  auto value = py::reinterpret_steal<py::object>(PyObject_GetAttr(object, name));
  if (!value) PyErr_Clear();
  return value;
}

int64_t as_integer(PyObject* value) {
  int64_t number = value ? PyNumber_AsSsize_t(value, nullptr) : kUnknown;
  if (number == -1) PyErr_Clear();
  return number;
}

py::object memory_of(PyObject* pointer) {
  static PyObject* mem = PyUnicode_InternFromString("mem");
  return attribute(pointer, mem);
}

// Where a memory object lies. No exception may be pending.
HOT MemoryRecord describe(PyObject* memory, Pool pool) {
  MemoryRecord record;
  record.pool = pool;
  if (PyObject_TypeCheck(memory, config.base_memory)) {
    auto* fields = reinterpret_cast<BaseMemory*>(memory);
    record.addr = fields->ptr;
    record.bytes = static_cast<int64_t>(fields->size);
    record.device = static_cast<int16_t>(fields->device_id);
  } else {
    static PyObject *ptr = PyUnicode_InternFromString("ptr"),
                    *size = PyUnicode_InternFromString("size");
    record.addr = as_integer(attribute(memory, ptr).ptr());
    record.bytes = as_integer(attribute(memory, size).ptr());
  }
  return record;
}

HOT int64_t current_stream_id(int device) {
  if (device < 0 || !driver.loaded) return kUnknown;
  intptr_t handle = config.takes_device
                        ? reinterpret_cast<intptr_t (*)(int)>(config.current_stream)(device)
                        : reinterpret_cast<intptr_t (*)()>(config.current_stream)();
  if (PyErr_Occurred()) {
    PyErr_Clear();
    return kUnknown;
  }
  return handles::stream_id_on(device, reinterpret_cast<CUstream>(handle));
}

HOT void note_allocation(PyObject* memory, Pool pool, Action action, int64_t requested_bytes) {
  MemoryRecord record = describe(memory, pool);
  if (record.addr <= 0 || record.bytes <= 0) return;
  record.action = action;
  record.requested_bytes = requested_bytes == kUnknown ? record.bytes : requested_bytes;
  record.stream = current_stream_id(record.device);
  stacks::Stack stack = stacks::current();
  record.stack = stack.id;
  record.instruction = stack.instruction;
  if (action == Action::alloc) record.contents = request.contents;
  live_memory::add(owner(memory), record);
  if (action == Action::alloc) ++requests::of_this_thread().blocks;
}

void note_unpooled(PyObject* memory, Pool pool, int64_t requested_bytes) {
  note_allocation(memory, pool, Action::segment_alloc, kUnknown);
  note_allocation(memory, pool, Action::alloc, requested_bytes);
}

// Leaves the pending exception as it is.
void note_failure(int64_t requested_bytes, Pool pool) {
  if (pool == kPinned || !config.on_failure) return;
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  PyObject* result =
      PyObject_CallFunction(config.on_failure, "OLi", error,
                            static_cast<long long>(requested_bytes), static_cast<int>(pool));
  Py_XDECREF(result);
  PyErr_Restore(type, error, traceback);
}

// The driver keeps an async pool's segments, and tells only their total.
void note_async_reserve(PyObject* pool, PyObject* memory) {
  auto total = py::reinterpret_steal<py::object>(PyObject_CallMethod(pool, "total_bytes", nullptr));
  if (!total) return PyErr_Clear();
  live_memory::set_total(kAsync, describe(memory, kAsync).device, Level::segment,
                         as_integer(total.ptr()), stacks::current().id);
}

PyObject* padded_request(PyObject* pool, Pool kind, PyObject* size) {
  auto allocate = py::reinterpret_steal<py::object>(PyObject_GetAttrString(pool, "malloc"));
  if (!allocate) return nullptr;
  auto handler = py::reinterpret_borrow<py::object>(config.padding_handler);
  request.padding = true;
  request.unpadded_bytes = as_integer(size);
  PyObject* pointer = PyObject_CallFunctionObjArgs(handler.ptr(), allocate.ptr(), size, nullptr);
  request.padding = false;
  if (!pointer && !request.depth) note_failure(request.unpadded_bytes, kind);
  return pointer;
}

struct PoolHook {
  using Table = FastMethodPatches<PoolHook>;
  Pool pool;

  template <class Entry>
  HOT static PyObject* run(Entry& entry, PyObject* self, PyObject* const* values, Py_ssize_t count,
                           PyObject* names) {
    Request& current = located(request);
    Pool pool = entry.hook.pool;
    // A pool under another pool hands out that one's segments; its own are noted further down.
    bool has_size = count + (names ? PyTuple_GET_SIZE(names) : 0) == 1;
    requests::State& thread = requests::of_this_thread();
    if (!recording || thread.pool_depth || !has_size)
      return entry.plain(self, values, count, names);
    int64_t requested_bytes = current.padding ? current.unpadded_bytes : as_integer(values[0]);
    begin_request(current, pool, requested_bytes);
    backlog::wait_for_room(backlog::Gil::may_be_released);
    if (config.padding_handler && !current.padding && pool != kPinned) {
      return padded_request(self, pool, values[0]);
    }

    int64_t refusals_before = thread.refusals;
    PyObject* pointer;
    {
      ScopedIncrement in_request(current.depth), in_pool(thread.pool_depth);
      current.pool = pool;
      current.blocks_before = thread.blocks;
      pointer = entry.plain(self, values, count, names);
    }
    if (!pointer) {
      if (!current.depth && !current.padding && thread.refusals == refusals_before) {
        note_failure(requested_bytes, pool);
      }
    } else if (py::object memory = memory_of(pointer)) {
      if (pool == kAsync) note_async_reserve(self, memory.ptr());
      note_allocation(memory.ptr(), pool, Action::alloc, requested_bytes);
    }
    return pointer;
  }
};

struct ConstructorHook {
  using Table = Patches<ConstructorHook, int, PyObject*, PyObject*, PyObject*>;
  std::optional<Pool> alone;
  bool calls_driver;

  template <class Entry>
  static int run(Entry& entry, PyObject* self, PyObject* args, PyObject* kwargs) {
    if (!recording) return entry.plain(self, args, kwargs);
    Request& current = request;
    requests::State& thread = requests::of_this_thread();
    int64_t blocks_before = thread.blocks, refusals_before = thread.refusals;
    std::optional<Pool> alone = entry.hook.alone;
    requests::Scoped wanted(thread.wanted, thread.wanted);
    if (alone && PyTuple_GET_SIZE(args)) {
      int64_t bytes = as_integer(PyTuple_GET_ITEM(args, 0));
      begin_request(current, *alone, bytes);
      thread.wanted = {current.contents, bytes};
    }
    int failed, unused = 0;
    {
      ScopedIncrement in_request(current.depth);
      ScopedIncrement in_driver(entry.hook.calls_driver ? this_thread().in_reporting_allocator
                                                        : unused);
      failed = entry.plain(self, args, kwargs);
    }
    if (failed) {
      if (alone && !current.depth && PyTuple_GET_SIZE(args) && thread.refusals == refusals_before) {
        note_failure(describe(self, *alone).bytes, *alone);
      }
    } else if (thread.pool_depth) {
      // An async pool's memory objects are its blocks, and another library has its own segments.
      if (current.pool != kAsync && thread.blocks == current.blocks_before) {
        note_allocation(self, current.pool, Action::segment_alloc, kUnknown);
      }
    } else if (alone && thread.blocks == blocks_before) {
      note_unpooled(self, *alone, kUnknown);
    }
    return failed;
  }
};

// Runs while an exception may be pending, so it reads only plain fields.
HOT void note_release(PyObject* memory, bool may_be_segment) {
  bool was_block = live_memory::remove(owner(memory), Level::block);
  bool is_pooled = std::string_view(Py_TYPE(memory)->tp_name) == "cupy.cuda.memory.PooledMemory";
  bool was_segment = !is_pooled && live_memory::remove(owner(memory), Level::segment);
  if (was_block || was_segment || !PyObject_TypeCheck(memory, config.base_memory)) return;

  // What is left is older than the recording, and was known by its address or only in a total.
  MemoryRecord record = describe(memory, kCupy);
  if (!record.addr) return;
  if (is_pooled) {
    live_memory::remove_from_remainder(record, Level::block);
  } else if (may_be_segment && !live_memory::remove(record.addr, Level::segment)) {
    live_memory::remove_from_remainder(record, Level::segment);
  }
}

struct DestructorHook {
  using Table = Patches<DestructorHook, void, PyObject*>;
  bool calls_driver;

  template <class Entry>
  HOT static void run(Entry& entry, PyObject* self) {
    // First, as another thread may be given the address as soon as it is free.
    if (recording) note_release(self, entry.hook.calls_driver);
    if (!entry.hook.calls_driver) return entry.plain(self);
    ScopedIncrement in_driver(this_thread().in_reporting_allocator);
    entry.plain(self);
  }
};

PyObject* call_foreign_allocator(PyObject* allocator, PyObject* size) {
  if (!recording) return PyObject_CallOneArg(allocator, size);
  Request& current = request;
  requests::State& thread = requests::of_this_thread();
  int64_t blocks_before = thread.blocks, refusals_before = thread.refusals;
  int64_t requested_bytes = as_integer(size);
  begin_request(current, kCustom, requested_bytes);
  PyObject* pointer;
  {
    ScopedIncrement in_request(current.depth);
    requests::Scoped wanted(thread.wanted, {current.contents, requested_bytes});
    pointer = PyObject_CallOneArg(allocator, size);
  }
  if (!pointer) {
    if (!current.depth && thread.refusals == refusals_before)
      note_failure(requested_bytes, kCustom);
    return nullptr;
  }
  // An allocator that draws on a followed one has been counted there.
  if (thread.blocks != blocks_before || thread.pool_depth) return pointer;
  py::object memory = memory_of(pointer);
  if (memory && !live_memory::holds(owner(memory.ptr()), Level::block)) {
    note_unpooled(memory.ptr(), kCustom, requested_bytes);
  }
  return pointer;
}

PyMethodDef watched_allocator_definition = {"watched_allocator", call_foreign_allocator, METH_O,
                                            nullptr};

PyTypeObject* as_type(const py::type& type) { return reinterpret_cast<PyTypeObject*>(type.ptr()); }

void check_layout(const py::type& base_memory) {
  py::object sample = base_memory();
  sample.attr("ptr") = 11;
  sample.attr("size") = 22;
  sample.attr("device_id") = 33;
  auto* fields = reinterpret_cast<BaseMemory*>(sample.ptr());
  if (as_type(base_memory)->tp_basicsize < static_cast<Py_ssize_t>(sizeof(BaseMemory)) ||
      fields->ptr != 11 || fields->size != 22 || fields->device_id != 33) {
    throw std::invalid_argument("its memory objects have a layout that cudaviz does not know");
  }
}

}  // namespace

void configure(py::type base_memory, py::capsule current_stream, bool takes_device,
               py::object on_failure) {
  check_layout(base_memory);
  config.base_memory = as_type(base_memory);
  config.current_stream = current_stream.get_pointer();
  config.takes_device = takes_device;
  Py_XSETREF(config.on_failure, on_failure.release().ptr());
}

void watch_pool(py::object malloc_method, Pool pool) {
  PoolHook::Table::apply(fast_method_slot(malloc_method.ptr())).hook = {pool};
}

void watch_constructor(py::type type, std::optional<Pool> alone, bool calls_driver) {
  ConstructorHook::Table::apply(&as_type(type)->tp_init).hook = {alone, calls_driver};
}

void watch_destructor(py::type type, bool calls_driver) {
  PyTypeObject* slots = as_type(type);
  // Pinned memory is a Python class, which frees in __del__.
  destructor* slot = slots->tp_finalize ? &slots->tp_finalize : &slots->tp_dealloc;
  DestructorHook::Table::apply(slot).hook = {calls_driver};
}

void restore() {
  PoolHook::Table::restore_all();
  ConstructorHook::Table::restore_all();
  DestructorHook::Table::restore_all();
  Py_CLEAR(config.on_failure);
}

py::object watched_allocator(py::object allocator) {
  return py::reinterpret_steal<py::object>(
      PyCFunction_New(&watched_allocator_definition, allocator.ptr()));
}

bool is_watched_allocator(py::handle allocator) {
  return PyCFunction_Check(allocator.ptr()) &&
         PyCFunction_GET_FUNCTION(allocator.ptr()) == call_foreign_allocator;
}

Contents latest_request() { return request.contents; }

void note_free(py::handle memory) {
  if (recording) note_release(memory.ptr(), false);
}

void set_padding_handler(py::object handler) {
  Py_XSETREF(config.padding_handler, handler.is_none() ? nullptr : handler.release().ptr());
}

}  // namespace cudaviz::cupy_hooks
