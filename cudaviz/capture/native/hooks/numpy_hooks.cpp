// Setting a handler of our own (NEP 49) would reach only the current context, and so miss other
// threads. Changing the functions inside the default handler reaches them all, and can be undone.
#include "hooks/numpy_hooks.h"

#include "core/live_memory.h"
#include "core/process.h"
#include "core/stacks.h"

namespace cudaviz::numpy_hooks {
namespace {

const Pool kPool = live_memory::pool_id("numpy");

constexpr int kDefaultHandlerSlot = 306;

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

Handler* patched;
Allocator plain;

void* note_allocation(void* data, size_t bytes, bool may_wait = true) {
  if (!data || !recording || this_thread().quiet) return data;
  stacks::Stack stack = stacks::current(stacks::OwnWork::skipped);
  if (stack.inside_cudaviz) return data;
  MemoryRecord record;
  record.pool = kPool;
  record.addr = reinterpret_cast<intptr_t>(data);
  record.bytes = record.requested_bytes = static_cast<int64_t>(bytes);
  record.stack = stack.id;
  live_memory::add(record.addr, record);
  if (may_wait) live_memory::wait_for_room();
  return data;
}

void note_free(void* data) {
  auto owner = reinterpret_cast<uintptr_t>(data);
  if (recording && live_memory::holds(owner, Level::block))
    live_memory::remove(owner, Level::block);
}

void* on_malloc(void* context, size_t bytes) {
  return note_allocation(plain.malloc(context, bytes), bytes);
}

void* on_calloc(void* context, size_t count, size_t each) {
  return note_allocation(plain.calloc(context, count, each), count * each);
}

void* on_realloc(void* context, void* data, size_t bytes) {
  void* moved = plain.realloc(context, data, bytes);
  if (moved) note_free(data);
  // Its array still points to the old place, so no other thread may run.
  return note_allocation(moved, bytes, false);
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
}

void restore() {
  if (patched) std::exchange(patched, nullptr)->allocator = plain;
  live_memory::forget(kPool);
}

}  // namespace cudaviz::numpy_hooks
