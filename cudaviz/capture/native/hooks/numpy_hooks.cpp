// Setting a handler of our own (NEP 49) would reach only the current context, and so miss other
// threads. Changing the functions inside the default handler reaches them all, and can be undone.
#include "hooks/numpy_hooks.h"

#include "core/array_types.h"
#include "core/backlog.h"
#include "core/live_memory.h"
#include "core/process.h"
#include "core/stacks.h"
#include "hooks/patches.h"

namespace cudaviz::numpy_hooks {
namespace {

const Pool kPool = live_memory::pool_id("numpy");

constexpr int kArrayTypeSlot = 2, kDefaultHandlerSlot = 306;

// PyDataMemAllocator and PyDataMem_Handler, which NEP 49 fixes.
struct Allocator {
  void* context;
  void* (*malloc)(void*, size_t);
  void* (*calloc)(void*, size_t, size_t);
  void* (*realloc)(void*, void*, size_t);
  void (*free)(void*, void*, size_t);
};
struct Handler {
  char name[127];
  uint8_t version;
  Allocator allocator;
};

// The start of PyArrayObject_fields.
struct Array {
  PyObject_HEAD char* data;
  int axes;
  Py_ssize_t *shape, *strides;
  PyObject *base, *dtype;
};

Handler* patched;
Allocator plain;
array_types::Newest newest;

struct AllocHook {
  using Table = Patches<AllocHook, PyObject*, PyTypeObject*, Py_ssize_t>;

  template <class Entry>
  static PyObject* run(Entry& entry, PyTypeObject* type, Py_ssize_t items) {
    PyObject* array = entry.plain(type, items);
    // A subtype may have inherited this slot, and be freed in a way of its own.
    if (patched && &type->tp_alloc == entry.slot) newest.made(array);
    return array;
  }
};

struct ArrayDeallocHook {
  using Table = Patches<ArrayDeallocHook, void, PyObject*>;

  template <class Entry>
  static void run(Entry& entry, PyObject* array) {
    newest.destroyed(array);
    entry.plain(array);
  }
};

// An instance of a subclass is not seen being made, so nothing is called a workspace.
const Array* array_being_made() {
  if (!PyGILState_Check()) return nullptr;
  auto* array = reinterpret_cast<Array*>(newest.of_this_thread());
  return array && !array->data && array->dtype ? array : nullptr;
}

void* note_allocation(const Array* array, void* data, size_t bytes, bool may_wait = true) {
  if (!data || !recording || this_thread().quiet) return data;
  stacks::Stack stack = stacks::current(stacks::OwnWork::skipped);
  if (stack.inside_cudaviz) return data;
  MemoryRecord record;
  record.pool = kPool;
  record.addr = reinterpret_cast<intptr_t>(data);
  record.bytes = record.requested_bytes = static_cast<int64_t>(bytes);
  record.stack = stack.id;
  record.instruction = stack.instruction;
  if (array) {
    record.contents = {array_types::intern(array->shape, array->axes, array->dtype, bytes), false};
  }
  live_memory::add(record.addr, record);
  if (may_wait) backlog::wait_for_room(backlog::Gil::may_be_released);
  return data;
}

void note_free(void* data) {
  auto owner = reinterpret_cast<uintptr_t>(data);
  if (recording && live_memory::holds(owner, Level::block))
    live_memory::remove(owner, Level::block);
}

void* on_malloc(void* context, size_t bytes) {
  const Array* array = array_being_made();
  return note_allocation(array, plain.malloc(context, bytes), bytes);
}

void* on_calloc(void* context, size_t count, size_t each) {
  // First, as NumPy lets go of the GIL for a large one.
  const Array* array = array_being_made();
  return note_allocation(array, plain.calloc(context, count, each), count * each);
}

void* on_realloc(void* context, void* data, size_t bytes) {
  void* moved = plain.realloc(context, data, bytes);
  if (moved) note_free(data);
  // Its array still points to the old place, so no other thread may run.
  return note_allocation(nullptr, moved, bytes, false);
}

void on_free(void* context, void* data, size_t bytes) {
  note_free(data);
  plain.free(context, data, bytes);
}

}  // namespace

void install(pybind11::capsule array_api) {
  if (patched) return;
  PyObject* capsule = *static_cast<PyObject**>(array_api.get_pointer<void*>()[kDefaultHandlerSlot]);
  patched = static_cast<Handler*>(PyCapsule_GetPointer(capsule, "mem_handler"));
  if (!patched) throw pybind11::error_already_set();
  plain = patched->allocator;
  patched->allocator = {plain.context, on_malloc, on_calloc, on_realloc, on_free};
  auto* array_type = static_cast<PyTypeObject*>(array_api.get_pointer<void*>()[kArrayTypeSlot]);
  newest.forget();
  ArrayDeallocHook::Table::apply(&array_type->tp_dealloc);
  AllocHook::Table::apply(&array_type->tp_alloc);
}

void restore() {
  if (patched) std::exchange(patched, nullptr)->allocator = plain;
  AllocHook::Table::restore_all();
  ArrayDeallocHook::Table::restore_all();
  live_memory::forget(kPool);
}

}  // namespace cudaviz::numpy_hooks
