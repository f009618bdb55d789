#include "hooks/torch_hooks.h"

#include <iterator>

#include "core/backlog.h"
#include "core/live_memory.h"
#include "core/requests.h"
#include "core/stacks.h"
#include "cuda/handles.h"
#include "hooks/imports.h"
#include "hooks/patches.h"

namespace cudaviz::torch_hooks {
namespace {

const Pool kTorch = live_memory::pool_id("torch");
constexpr char kAllocatorLibrary[] = "libc10_cuda.so", kOperatorLibrary[] = "libtorch_cuda.so";

// c10's types, as they are passed.
struct Device {
  int8_t type, index;
};
struct Stream {
  Device device;
  int64_t id;
};
struct Sizes {
  const Py_ssize_t* first;
  size_t count;
};
// The destructor has it returned through memory, as the real one is.
struct Tensor {
  void* handle;
  Tensor(const Tensor&) = delete;
  ~Tensor() {}
};

struct ScalarType {
  const char* name;
  int bytes;
};
// By c10::ScalarType, whose numbers saved models rely on.
constexpr ScalarType kScalarTypes[] = {
    {"uint8", 1},       {"int8", 1},     {"int16", 2},    {"int32", 4},       {"int64", 8},
    {"float16", 2},     {"float32", 4},  {"float64", 8},  {"complex32", 4},   {"complex64", 8},
    {"complex128", 16}, {"bool", 1},     {"qint8", 1},    {"quint8", 1},      {"qint32", 4},
    {"bfloat16", 2},    {"quint4x2", 1}, {"quint2x4", 1}, {"bits1x8", 1},     {"bits2x4", 1},
    {"bits4x2", 1},     {"bits8", 1},    {"bits16", 2},   {"float8_e5m2", 1}, {"float8_e4m3fn", 1}};

Imports& imports = *new Imports;
void (*plain_report)(void*, int64_t, size_t, size_t, Device);
void (*plain_report_refusal)(int64_t, size_t, size_t, Device);
int (*plain_malloc)(void**, size_t);
int (*plain_free)(void*);
Tensor (*plain_empty)(Sizes, void*, uint64_t, int8_t, uint16_t);
Tensor (*plain_empty_strided)(Sizes, Sizes, void*, uint64_t, int8_t);
Stream (*current_stream)(int8_t);
CUstream (*handle_of)(const Stream*);

struct DeviceState {
  std::atomic<size_t> reserved;
  std::atomic<int64_t> default_stream;
} devices[128];

MemoryRecord on_current_stream(int8_t device, int64_t bytes) {
  MemoryRecord record;
  record.pool = kTorch;
  record.bytes = bytes;
  Stream stream = current_stream(device);
  record.device = stream.device.index;
  CUstream handle = handle_of(&stream);
  handles::Identity found = handles::stream_in_current_context(handle);
  record.stream = found.id;
  if (!handle) {
    // An autograd thread has no context until its first launch.
    std::atomic<int64_t>& known = devices[record.device].default_stream;
    if (found.device == record.device) known = found.id;
    record.stream = known;
  }
  return record;
}

// These run under the allocator's mutex, so they must never wait for the GIL.

void report(void* address, int64_t bytes, size_t used, size_t reserved, Device device) {
  if (recording) {
    // Without CUPTI, only this tells of expandable segments.
    if (devices[device.index].reserved.exchange(reserved) != reserved) {
      live_memory::set_total(kTorch, device.index, Level::segment, reserved);
    }
    if (bytes > 0) {
      MemoryRecord block = on_current_stream(device.index, bytes);
      block.addr = reinterpret_cast<intptr_t>(address);
      requests::note_block(block);
    } else {
      live_memory::remove(reinterpret_cast<uintptr_t>(address), Level::block);
    }
  }
  plain_report(address, bytes, used, reserved, device);
}

void report_refusal(int64_t bytes, size_t used, size_t reserved, Device device) {
  if (recording) {
    RefusalRecord facts = handles::refusal_on_current_device();
    facts.used_bytes = used;
    facts.reserved_bytes = reserved;
    live_memory::set_total(kTorch, device.index, Level::segment, reserved);
    requests::note_refusal(on_current_stream(device.index, bytes), facts);
  }
  plain_report_refusal(bytes, used, reserved, device);
}

// Not left to CUPTI, which torch.profiler may have taken.
int take_segment(void** address, size_t bytes) {
  int error;
  {
    ScopedIncrement in_driver(this_thread().in_reporting_allocator);
    error = plain_malloc(address, bytes);
  }
  if (recording && !error && *address) {
    MemoryRecord segment = on_current_stream(kUnknown, bytes);
    segment.addr = reinterpret_cast<intptr_t>(*address);
    requests::note_segment(segment);
  }
  return error;
}

int return_segment(void* address) {
  if (recording) live_memory::remove(reinterpret_cast<uintptr_t>(address), Level::segment);
  ScopedIncrement in_driver(this_thread().in_reporting_allocator);
  return plain_free(address);
}

requests::Wanted tensor_of(Sizes shape, uint8_t type) {
  if (!recording || type >= std::size(kScalarTypes)) return {};
  backlog::wait_for_room(backlog::Gil::may_be_released);
  auto [name, item_bytes] = kScalarTypes[type];
  return requests::array(shape.first, shape.count, name, item_bytes);
}

Tensor empty(Sizes shape, void* allocator, uint64_t keys, int8_t type, uint16_t format) {
  requests::Scoped wanted(requests::of_this_thread().wanted, tensor_of(shape, type));
  return plain_empty(shape, allocator, keys, type, format);
}

Tensor empty_strided(Sizes shape, Sizes strides, void* allocator, uint64_t keys, int8_t type) {
  requests::Scoped wanted(requests::of_this_thread().wanted, tensor_of(shape, type));
  return plain_empty_strided(shape, strides, allocator, keys, type);
}

struct BackwardHook {
  using Table = Patches<BackwardHook, PyObject*, PyObject*, PyObject*, PyObject*>;

  template <class Entry>
  static PyObject* run(Entry& entry, PyObject* self, PyObject* args, PyObject* kwargs) {
    if (!recording) return entry.plain(self, args, kwargs);
    stacks::Loan loan;
    return entry.plain(self, args, kwargs);
  }
};

}  // namespace

bool watch_allocator() {
  for (DeviceState& device : devices) {
    device.reserved = 0;
    device.default_stream = kUnknown;
  }
  current_stream = reinterpret_cast<decltype(current_stream)>(
      Imports::find(kAllocatorLibrary, "_ZN3c104cuda20getCurrentCUDAStreamEa"));
  handle_of = reinterpret_cast<decltype(handle_of)>(
      Imports::find(kAllocatorLibrary, "_ZNK3c104cuda10CUDAStream6streamEv"));
  if (!current_stream || !handle_of ||
      !imports.redirect(kAllocatorLibrary, "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE",
                        report, plain_report)) {
    return false;
  }
  imports.redirect(kAllocatorLibrary, "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE",
                   report_refusal, plain_report_refusal);
  if (imports.redirect(kAllocatorLibrary, "cudaFree", return_segment, plain_free)) {
    imports.redirect(kAllocatorLibrary, "cudaMalloc", take_segment, plain_malloc);
  }
  return true;
}

void watch_tensors() {
  imports.redirect(kOperatorLibrary,
                   "_ZN2at6detail13empty_genericEN3c108ArrayRefIlEEPNS1_9AllocatorENS1_"
                   "14DispatchKeySetENS1_10ScalarTypeESt8optionalINS1_12MemoryFormatEE",
                   empty, plain_empty);
  imports.redirect(kOperatorLibrary,
                   "_ZN2at6detail21empty_strided_genericEN3c108ArrayRefIlEES3_PNS1_9AllocatorENS1_"
                   "14DispatchKeySetENS1_10ScalarTypeE",
                   empty_strided, plain_empty_strided);
}

void watch_backward(pybind11::object run_backward) {
  PyMethodDef& definition = definition_of(run_backward.ptr());
  if (convention_of(definition) != (METH_VARARGS | METH_KEYWORDS)) {
    throw std::invalid_argument("run_backward has a calling convention that cudaviz does not know");
  }
  BackwardHook::Table::apply(reinterpret_cast<BackwardHook::Table::Function*>(&definition.ml_meth));
}

void restore() {
  imports.restore();
  BackwardHook::Table::restore_all();
}

}  // namespace cudaviz::torch_hooks
