#include "cuda/work_calls.h"

#include <utility>

#include "core/journal.h"
#include "core/live_memory.h"
#include "cuda/operands.h"
#include "cuda/orders.h"
#include "cuda/round_trips.h"
#include "debugging/pending_assertions.h"
#include "debugging/progress_markers.h"
#include "kernels/functions.h"

namespace cudaviz::work_calls {
namespace {

using Call = HeardCall;

// CuPy builds its own kernels with the classes that users do, and prefixes their names.
bool is_users_kernel(const Call& call) {
  if (call.facts.role == Role::graph_launch) return true;
  const char* name = call.data.symbolName;
  if (!call.thread.in_user_kernel || !name) return false;
  return std::strncmp(name, "cupy_", 5) != 0 && std::strncmp(name, "cupyx_", 6) != 0;
}

HOT void enter_stream_call(const Call& call, Entered& entry) {
  entry.subject = handles::stream(call.stream(), call.data.context);
  entry.captured = handles::is_capturing(call.stream());
}

HOT CallRecord stream_record(const Call& call, CallKind kind) {
  // The runtime may create the context only inside the call.
  if (call.entry.subject.id == kUnknown) {
    call.entry.subject = handles::stream(call.stream(), call.data.context);
  }
  CallRecord record = call.new_record(kind, call.entry.subject);
  record.stream = call.entry.subject.id;
  record.operand = call.event();
  return record;
}

handles::Identity waited_context(const Call& call) {
  bool has_argument = call.facts.id == CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize_v2;
  CUcontext named = has_argument ? call.argument<CUcontext>() : nullptr;
  return handles::context(named ? named : call.data.context);
}

void tell_order(const Call& call, const char* kind) {
  if (!orders::are_kept()) return;
  Role role = call.facts.role;
  bool is_device = role == Role::device_sync || role == Role::free || role == Role::free_host;
  orders::add({kind, is_device ? waited_context(call) : call.entry.subject, call.event()});
}

HOT void note_operands(const operands::Addresses& addresses, OperandKind kind,
                       const CallRecord& record) {
  OperandRecord use;
  use.kind = kind;
  use.time_ns = record.start_ns;
  use.generation = record.generation;
  use.correlation = record.correlation;
  use.stack = record.stack;
  live_memory::note_operands(addresses, use);
}

HOT void note_operands(const Call& call, OperandKind kind, const CallRecord& record) {
  if (!operands::are_recorded() || !live_memory::has_large_block()) return;
  note_operands(operands::of_call(call.facts, call.data.functionParams), kind, record);
  if (call.facts.direction == Direction::upload) {
    auto ends = call.argument<cuMemcpyHtoD_v2_params>();
    note_operands(operands::in_upload(ends.srcHost, ends.ByteCount), OperandKind::table, record);
  }
}

// For a call that does no work now, after which its blocks can be reached out of sight.
void note_exposure(const Call& call, OperandKind kind) {
  note_operands(call, kind, call.new_record(CallKind::launch, {}));
}

void note_graph(const Call& call, CUgraphExec executable) {
  if (!operands::are_recorded()) return;
  note_operands(operands::remember_graph(executable, call.argument<CUgraph>(sizeof(void*))),
                OperandKind::capture, call.new_record(CallKind::launch, {}));
}

HOT void leave_launch(const Call& call) {
  int64_t announced = std::exchange(call.thread.announced_generation, 0);
  bool is_graph = call.facts.role == Role::graph_launch;
  if (call.result()) {
    if (is_graph) return;
    CallRecord refused = call.new_record(CallKind::launch, handles::context(call.data.context));
    if (call.data.symbolName) refused.name = names::intern(call.data.symbolName);
    return functions::note_refusal(call.facts, call.data.functionParams, refused, call.result());
  }
  functions::Known function;
  if (!is_graph) {
    function = functions::note_launch(call.facts, call.data.functionParams, call.data.symbolName,
                                      call.entry.is_users);
  }
  if (call.entry.captured) return note_exposure(call, OperandKind::capture);
  CallRecord record = stream_record(call, is_graph ? CallKind::graph_launch : CallKind::launch);
  record.generation = call.thread.last_generation = announced ? announced : take_generations(1);
  record.name = function.name;
  record.function = function.id;
  record.marker_before = call.entry.marker_before;
  record.marker_after = progress_markers::after_launch(call.stream(), call.entry.subject,
                                                       record.generation, call.entry.single_out);
  calls.add(record);
  note_operands(call, is_graph ? OperandKind::graph : OperandKind::launch, record);
}

// For a call that hands the GPU's results to the host.
void report_failed_assertions(const Call& call) {
  if (!call.result() && pending_assertions::must_fail_wait(call.thread.id))
    call.result() = CUDA_ERROR_ASSERT;
}

void leave_wait(const Call& call, CallRecord record, const char* kind) {
  record.failed = call.result() != CUDA_SUCCESS;
  record.operand = call.event();
  calls.add(record);
  if (!record.failed) {
    tell_order(call, kind);
    if (record.kind == CallKind::stream) progress_markers::note_wait(record.stream);
  }
  report_failed_assertions(call);
}

void leave_queued(const Call& call, CallKind kind, const char* order = nullptr) {
  if (call.entry.captured) return note_exposure(call, OperandKind::capture);
  CallRecord record = stream_record(call, kind);
  if (call.facts.direction != Direction::other) {
    auto ends = call.argument<cuMemcpyHtoD_v2_params>();
    if (call.facts.direction == Direction::download) {
      round_trips::note_download(call.argument<void*>(), ends.ByteCount);
    } else if (auto upload = round_trips::note_upload(ends.srcHost, ends.ByteCount)) {
      record.returning = upload->is_returning;
      record.repeated = upload->is_repeated;
    }
  }
  calls.add(record);
  note_operands(call, OperandKind::copy, record);
  if (order) tell_order(call, order);
}

// CUPTI calls a copy between two contexts of one GPU an ordinary one, and omits its ends.
void leave_peer_copy(const Call& call) {
  if (call.entry.captured) return note_exposure(call, OperandKind::capture);
  CallRecord record = stream_record(call, CallKind::copy);
  auto ends = call.argument<cuMemcpyPeer_params>();
  record.source_context = static_cast<int32_t>(handles::context(ends.srcContext).id);
  record.target_context = static_cast<int32_t>(handles::context(ends.dstContext).id);
  calls.add(record);
  note_operands(call, OperandKind::copy, record);
}

[[gnu::noinline]] void leave_after_success(const Call& call) {
  switch (call.facts.role) {
    case Role::async_copy:
      return leave_queued(call, CallKind::copy);
    case Role::peer_copy:
      return leave_peer_copy(call);
    case Role::blocking_copy:
      leave_queued(call, CallKind::copy, "copy");
      return report_failed_assertions(call);
    case Role::event_record:
      return leave_queued(call, CallKind::event_record, "event_record");
    case Role::stream_wait_event:
      return leave_queued(call, CallKind::stream_wait_event, "stream_wait_event");
    case Role::stream_query:
      return tell_order(call, "stream");
    case Role::event_query:
      return tell_order(call, "event");
    case Role::free:
    case Role::free_host:
      // Unlike its stream-ordered form, a plain free waits for the device.
      if (call.facts.stream_at == kAbsent && call.argument<uintptr_t>()) tell_order(call, "device");
      return;
    case Role::graph_instantiate:
      return note_graph(call, *call.argument<CUgraphExec*>());
    case Role::graph_update:
      return note_graph(call, call.argument<CUgraphExec>());
    case Role::export_memory:
      return note_exposure(call, OperandKind::ipc);
    case Role::texture_create:
      return note_exposure(call, OperandKind::texture);
    default:
      return;
  }
}

}  // namespace

HOT void enter(const Call& call) {
  Entered& entry = call.entry;
  switch (call.facts.role) {
    case Role::launch:
    case Role::launch_with_config:
    case Role::graph_launch:
      enter_stream_call(call, entry);
      entry.is_users = is_users_kernel(call);
      entry.single_out = single_out_all || entry.is_users;
      entry.marker_before = !entry.captured && progress_markers::before_launch(
                                                   call.stream(), entry.subject, entry.single_out);
      break;
    case Role::async_copy:
    case Role::peer_copy:
    case Role::blocking_copy:
    case Role::stream_sync:
    case Role::stream_query:
    case Role::event_record:
    case Role::stream_wait_event:
      enter_stream_call(call, entry);
      break;
    case Role::capture_begin:
      // A stream cannot be asked for its id once it captures, so ask now.
      enter_stream_call(call, entry);
      handles::capture_begins();
      break;
    case Role::graph_destroy:
      operands::forget_graph(call.argument<CUgraphExec>());
      break;
    default:
      break;
  }
}

HOT void leave(const Call& call) {
  switch (call.facts.role) {
    case Role::launch:
    case Role::launch_with_config:
    case Role::graph_launch:
      return leave_launch(call);
    case Role::device_sync:
      return leave_wait(call, call.new_record(CallKind::device, waited_context(call)), "device");
    case Role::stream_sync:
      return leave_wait(call, stream_record(call, CallKind::stream), "stream");
    case Role::event_sync:
      return leave_wait(call, call.new_record(CallKind::event, handles::context(call.data.context)),
                        "event");
    case Role::capture_begin:
      if (call.result() != CUDA_SUCCESS) handles::capture_ended();
      return;
    // A capture ends even when the call reports that it had been invalidated.
    case Role::capture_end:
      if (!handles::is_capturing(call.stream())) handles::capture_ended();
      return;
    default:
      if (call.result() == CUDA_SUCCESS) leave_after_success(call);
  }
}

}  // namespace cudaviz::work_calls
