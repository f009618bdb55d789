// The one binding module. cudaviz/capture/_native.pyi lists what it offers.
#include <pybind11/native_enum.h>

#include <future>

#include "binding_tools.h"
#include "collector/bindings.h"
#include "collector/collector.h"
#include "core/journal.h"
#include "core/live_memory.h"
#include "core/requests.h"
#include "core/stacks.h"
#include "cuda/activity.h"
#include "cuda/callbacks.h"
#include "cuda/callers.h"
#include "cuda/correlations.h"
#include "cuda/handles.h"
#include "cuda/nvtx.h"
#include "cuda/operands.h"
#include "cuda/orders.h"
#include "cuda/work_calls.h"
#include "debugging/pending_assertions.h"
#include "debugging/probes.h"
#include "debugging/progress_markers.h"
#include "decoding/drain.h"
#include "hooks/cupy_arrays.h"
#include "hooks/cupy_hooks.h"
#include "hooks/numpy_hooks.h"
#include "hooks/redirects.h"
#include "hooks/rmm_hooks.h"
#include "hooks/torch_hooks.h"
#include "inspection/heap.h"
#include "kernels/functions.h"
#include "kernels/pc_sampling.h"
#include "sampling/sampler.h"

namespace py = pybind11;
using namespace cudaviz;

namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

struct Quiet {};

std::optional<int64_t> unless(int64_t blank, int64_t value) {
  return value == blank ? std::nullopt : std::optional(value);
}

void clear() {
  Collector::stop_any();
  Drain().refill(false, false);
  functions::reset();
  live_memory::reset();
  names::reset();
  handles::reset(false);
  correlations::reset();
  progress_markers::reset();
  tables_overflowed = false;
  callbacks::fatal_status = 0;
}

using Paths = std::vector<std::string>;

void start(std::string package, Paths callers, Paths go_betweens, Paths libraries) {
  clear();
  stacks::start({package, callers, go_betweens, libraries, {}});
  ++recording_number;
  recording = true;
}

void stop() {
  recording = false;
  sampler::stop();
  stacks::stop();
  clear();
}

// On a thread of its own, so that Ctrl-C and the timeout work although a kernel never ends.
std::optional<int> wait_for_contexts(std::vector<uintptr_t> handles,
                                     std::optional<double> timeout_s) {
  std::vector<CUcontext> contexts;
  for (uintptr_t handle : handles) contexts.push_back(reinterpret_cast<CUcontext>(handle));
  auto wait = std::make_shared<std::packaged_task<std::optional<int>()>>(
      [contexts] { return handles::wait_for_contexts(contexts); });
  auto status = wait->get_future();
  try {
    pthread_detach(start_thread("cudaviz wait", [wait] { (*wait)(); }));
  } catch (const std::system_error&) {
    return std::nullopt;
  }
  auto has_ended = [&](int64_t patience_ns) {
    return status.wait_for(std::chrono::nanoseconds(patience_ns)) == std::future_status::ready;
  };
  return wait_interruptibly(has_ended, timeout_s) ? status.get() : std::nullopt;
}

int start_cupti() {
  SignalsBlocked for_its_threads;
  handles::reset(true);
  CUptiResult result = callbacks::subscribe();
  if (!result && (result = activity::enable())) {
    activity::disable();
    callbacks::unsubscribe();
  }
  if (result) handles::reset(false);
  return result;
}

std::string cupti_error_name(int result) {
  const char* name = nullptr;
  cupti.cuptiGetResultString(static_cast<CUptiResult>(result), &name);
  return name ? name : "an unknown error";
}

py::list take_orders() {
  py::list taken;
  for (const auto& [kind, subject, event] : orders::take()) {
    const char* flavour = subject.is_non_blocking ? "non_blocking" : "blocking";
    taken.append(py::make_tuple(kind, subject.id, subject.context,
                                subject.is_legacy ? "legacy" : flavour, event));
  }
  return taken;
}

using Shape = std::vector<Py_ssize_t>;

requests::Wanted array_of(const Shape& shape, const std::string& dtype, int64_t item_bytes) {
  if (dtype.empty()) return {};
  return requests::array(shape.data(), shape.size(), dtype, item_bytes);
}

MemoryRecord memory_at(Pool pool, int64_t addr, int64_t bytes, int16_t device) {
  MemoryRecord record;
  record.pool = pool;
  record.addr = addr;
  record.bytes = bytes;
  record.device = device;
  return record;
}

void adopt(uintptr_t owner, Level level, Pool pool, int64_t addr, int64_t bytes, int16_t device,
           Shape shape, std::string dtype, int64_t item_bytes, int64_t stream, bool is_mapped) {
  MemoryRecord record = memory_at(pool, addr, bytes, device);
  record.contents = array_of(shape, dtype, item_bytes).contents;
  record.stream = stream;
  if (level == Level::segment) {
    record.action = is_mapped ? Action::segment_map : Action::segment_alloc;
  }
  live_memory::adopt(owner, record);
}

// Each calls `function` with the thread's request so described.

py::object for_array(Shape shape, std::string dtype, int64_t item_bytes, py::function function) {
  requests::Scoped wanted(requests::of_this_thread().wanted, array_of(shape, dtype, item_bytes));
  return function();
}

py::object for_pool(Pool pool, py::function function) {
  requests::Scoped<std::optional<Pool>> serving(requests::of_this_thread().serving, pool);
  return function();
}

py::object as_user_kernel(py::function function) {
  ScopedIncrement inside(this_thread().in_user_kernel);
  return function();
}

int64_t add_failure(Pool pool, int64_t bytes, int64_t requested_bytes, int16_t device,
                    int64_t stream) {
  MemoryRecord record = memory_at(pool, kUnknown, bytes, device);
  record.requested_bytes = requested_bytes;
  record.stream = stream;
  record.contents = cupy_hooks::latest_request();
  stacks::Stack stack = stacks::current();
  record.stack = stack.id;
  record.instruction = stack.instruction;
  return live_memory::add_failure(record);
}

void bind_types(py::module_& module) {
  PYBIND11_NUMPY_DTYPE(Contents, array_type, is_workspace);
  PYBIND11_NUMPY_DTYPE(MemoryRecord, time_ns, addr, bytes, requested_bytes, stream, block, contents,
                       stack, instruction, thread, device, action, pool, inferred);
  PYBIND11_NUMPY_DTYPE(RefusalRecord, time_ns, bytes, stream, used_bytes, reserved_bytes,
                       device_free_bytes, device_total_bytes, stack, thread, device, pool);
  PYBIND11_NUMPY_DTYPE(CallRecord, start_ns, end_ns, generation, stream, context, operand,
                       source_context, target_context, correlation, stack, name, function, thread,
                       device, returning, repeated, kind, failed, marker_before, marker_after);
  PYBIND11_NUMPY_DTYPE(ActivityRecord, start_ns, end_ns, bytes, grid_id, correlation, stream,
                       context, device, graph, name, grid_x, grid_y, grid_z, block_x, block_y,
                       block_z, shared_bytes, registers, source_device, source_context,
                       target_device, target_context, kind, copy_kind, pageable);
  PYBIND11_NUMPY_DTYPE(WorkRecord, call, activity, generation, is_unplaced);
  PYBIND11_NUMPY_DTYPE(ResourceRecord, id, cupti_id, handle, context, created_ns, destroyed_ns,
                       creation_flags, priority, name, device, kind);
  module.attr("UNKNOWN") = kUnknown;
  module.attr("FATAL_STATUSES") = callbacks::kFatalStatuses;
  module.attr("WORK") = py::dtype::of<WorkRecord>();
  module.attr("SMALLEST_OPERAND_BYTES") = kSmallestOperandBytes;
  module.attr("DISPATCH_NS") = sampler::kDispatchNs;

  py::native_enum<Level>(module, "Level", "enum.IntEnum")
      .value("block", Level::block)
      .value("segment", Level::segment)
      .finalize();
  py::native_enum<sampler::Threads>(module, "Threads", "enum.IntEnum")
      .value("none", sampler::Threads::none)
      .value("users", sampler::Threads::users)
      .value("users_and_main", sampler::Threads::users_and_main)
      .finalize();
}

void bind_recorder(py::module_& module) {
  module.def("start", start);
  module.def("stop", stop);
  module.def("now_ns", now_ns);
  module.def("add_user_folder", stacks::add_user_folder);
  module.def("start_sampler", sampler::start);
  module.def("stop_sampler", sampler::stop);
  module.def("sample", sampler::watch);
  module.def("thread_id", [] { return this_thread().id; });
  module.def("stacks_taken", [] { return this_thread().stacks_taken; });
  module.def("demangle", names::demangled);
  module.def("limit_tables", [](size_t bytes) { table_limit_bytes = bytes; });
  module.def("limit_queued_records", activity::limit_buffers);
  module.def("tables_overflowed", [] { return tables_overflowed.load(); });
  module.def("current_stack", [] { return recording ? stacks::current().id : 0; });
  py::class_<Quiet>(module, "quiet")
      .def(py::init<>())
      .def("__enter__", [](Quiet&) { ++this_thread().quiet; })
      .def("__exit__", [](Quiet&, py::args) { --this_thread().quiet; });
  module.def("nvtx_calls_heard", nvtx::calls_heard);
  module.def("push_range", nvtx::push_range);
  module.def("pop_range", nvtx::pop_range);
  module.def("start_range", nvtx::start_range);
  module.def("end_range", nvtx::end_range);
  module.def("take_generations", take_generations);
  module.def("announce_generation",
             [](int64_t generation) { this_thread().announced_generation = generation; });
  module.def("last_generation", [] { return unless(0, this_thread().last_generation); });
}

void bind_cuda(py::module_& module) {
  module.def("load_driver", load_driver);
  module.def("cuda_is_initialised", cuda_is_initialised);
  module.def("load_cupti", load_cupti);
  module.def("cupti_version", [] {
    uint32_t version = 0;
    cupti.cuptiGetVersion(&version);
    return version;
  });
  module.def("cupti_error_name", cupti_error_name);
  module.def("start_cupti", start_cupti, WithoutGil());
  module.def("enable_activity", [] { return static_cast<int>(activity::enable()); }, WithoutGil());
  module.def("disable_activity", activity::disable, WithoutGil());
  module.def("flush_activity", activity::flush, WithoutGil());
  module.def("unsubscribe", callbacks::unsubscribe, WithoutGil());
  module.def("finalize_cupti", [] { cupti.cuptiFinalize(); }, WithoutGil());
  module.def(
      "decode_activity",
      [](uintptr_t record) { activity::decode(reinterpret_cast<CUpti_Activity*>(record)); },
      WithoutGil());

  module.def("stream_id", [](uintptr_t handle) {
    return handles::stream_in_current_context(reinterpret_cast<CUstream>(handle)).id;
  });
  module.def("name_stream", [](uintptr_t handle, std::string_view name) {
    handles::name_stream(reinterpret_cast<CUstream>(handle), names::intern(name));
  });
  module.def("name_context", [](uintptr_t handle, std::string_view name) {
    handles::name_context(reinterpret_cast<CUcontext>(handle), names::intern(name));
  });
  module.def("any_capture", handles::any_capture);
  module.def("wait_for_contexts", wait_for_contexts);
  module.def("has_other_cuda_thread", callbacks::has_other_calling_thread);
  module.def("hears_driver_calls", callbacks::subscribed);
  module.def("records_operands",
             [] { return callbacks::subscribed() && operands::are_recorded(); });
  module.def("allow_operands", operands::allow);
  module.def("keep_orders", orders::keep);
  module.def("take_orders", take_orders);
  module.def("single_out_all_launches", [](bool on) { work_calls::single_out_all = on; });
  module.def("fatal_status", [] { return callbacks::fatal_status.load(); });
  module.def("progress_markers", progress_markers::progress);
  module.def("watch_assertion_flags", pending_assertions::watch);
  module.def("set_pending_assertions", pending_assertions::set_unraised);
  module.def("take_failed_wait", pending_assertions::take_failed_wait);
}

void bind_kernels(py::module_& module) {
  module.def(
      "start_pc_sampling",
      [](uintptr_t context, int device) {
        return pc_sampling::start(reinterpret_cast<CUcontext>(context), device);
      },
      WithoutGil());
  module.def("stop_pc_sampling", pc_sampling::stop_all, WithoutGil());
  module.def("callbacks_still_come", callbacks::still_come, WithoutGil());
  module.def("take_pc_samples", pc_sampling::take, WithoutGil());
  module.def("take_pc_sampling_losses", pc_sampling::take_losses, WithoutGil());
  module.def("cubin_checksum", pc_sampling::checksum);
  module.def("launch_probe", probes::launch, WithoutGil());
  module.def("record_probe_event", probes::record, WithoutGil());
  module.def("stream_and_context", probes::stream_and_context);
  module.def("fingerprint", probes::fingerprint);
}

void bind_memory(py::module_& module) {
  module.def("pool_id", live_memory::pool_id);
  module.def("pool_name", live_memory::pool_name);
  module.def("configure_cupy", cupy_hooks::configure);
  module.def("watch_pool", cupy_hooks::watch_pool);
  module.def("watch_constructor", cupy_hooks::watch_constructor);
  module.def("watch_destructor", cupy_hooks::watch_destructor);
  module.def("restore_cupy", cupy_hooks::restore);
  module.def("watch_cupy_arrays", cupy_arrays::install);
  module.def("restore_cupy_arrays", cupy_arrays::restore);
  module.def("watched_allocator", cupy_hooks::watched_allocator);
  module.def("is_watched_allocator", cupy_hooks::is_watched_allocator);
  module.def("note_free", cupy_hooks::note_free);
  module.def("set_padding_handler", cupy_hooks::set_padding_handler);
  module.def("watch_numpy", numpy_hooks::install);
  module.def("restore_numpy", numpy_hooks::restore);
  module.def("adopt", adopt, py::arg("owner"), py::arg("level"), py::arg("pool"), py::arg("addr"),
             py::arg("size"), py::arg("device"), py::arg("shape") = py::tuple(),
             py::arg("dtype") = "", py::arg("item_bytes") = 0, py::arg("stream") = kUnknown,
             py::arg("is_mapped") = false);
  module.def("holds", live_memory::holds);
  module.def("set_total", [](Pool pool, int device, Level level, int64_t bytes) {
    live_memory::set_total(pool, device, level, bytes);
  });
  module.def("add_failure", add_failure);
  module.def("block_origin", [](int64_t address) {
    MemoryRecord block = live_memory::block_at(address).value_or(MemoryRecord{});
    return std::pair(unless(0, block.stack), unless(kUnknown, block.time_ns));
  });
  module.def("heap_references", heap::references);
  module.def("group_edges", heap::group_edges);
  module.def("spread", heap::spread);
  module.def("set_call_handler", redirects::set_call_handler);
  module.def("set_method_handler", redirects::set_method_handler);
  module.def("mark_user_kernels", redirects::mark_user_kernels);
}

void bind_other_libraries(py::module_& module) {
  module.def("watch_torch_allocator", torch_hooks::watch_allocator);
  module.def("watch_torch_tensors", torch_hooks::watch_tensors);
  module.def("watch_torch_backward", torch_hooks::watch_backward);
  module.def("restore_torch", torch_hooks::restore);
  module.def("watch_rmm", rmm_hooks::install);
  module.def("restore_rmm", rmm_hooks::restore);
  module.def(
      "add_caller",
      [](std::string library, Pool pool, bool is_host, bool takes_blocks) {
        callers::add({std::move(library), pool, is_host, takes_blocks});
      },
      py::arg("library"), py::arg("pool"), py::arg("is_host") = false,
      py::arg("takes_blocks") = false);
  module.def("forget_callers", callers::forget);
  module.def("live_segments", [] { return as_array(live_memory::segments()); });
  module.def("for_array", for_array);
  module.def("for_pool", for_pool);
  module.def("as_user_kernel", as_user_kernel);
  module.def("note_block", [](Pool pool, int64_t addr, int64_t bytes, int16_t device) {
    if (recording) requests::note_block(memory_at(pool, addr, bytes, device));
  });
  module.def("note_block_free", [](uintptr_t addr) {
    if (recording) live_memory::remove(addr, Level::block);
  });
  module.def("note_refusal", [](Pool pool, int64_t bytes, int16_t device) {
    if (!recording) return;
    requests::note_refusal(memory_at(pool, kUnknown, bytes, device),
                           handles::refusal_on_current_device());
  });
  module.def("disown_block_at", live_memory::disown_block_at);
  module.def("is_in_block", [](int64_t addr) { return live_memory::block_at(addr).has_value(); });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  bind_types(module);
  bind_recorder(module);
  bind_collector(module);
  bind_cuda(module);
  bind_kernels(module);
  bind_memory(module);
  bind_other_libraries(module);
}
