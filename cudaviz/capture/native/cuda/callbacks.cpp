#include "cuda/callbacks.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/journal.h"
#include "core/live_memory.h"
#include "core/requests.h"
#include "core/stacks.h"
#include "cuda/callers.h"
#include "cuda/correlations.h"
#include "cuda/driver_calls.h"
#include "cuda/handles.h"
#include "cuda/operands.h"
#include "cuda/orders.h"
#include "cuda/round_trips.h"
#include "debugging/pending_assertions.h"
#include "debugging/progress_markers.h"
#include "kernels/functions.h"
#include "kernels/pc_sampling.h"
#include "sampling/cuda_calls.h"

namespace cudaviz::callbacks {

std::atomic<int> fatal_status{0};
std::atomic<bool> single_out_all{false};

namespace {

const Pool kDriver = live_memory::pool_id("driver"), kPinned = live_memory::pool_id("pinned");

constexpr uint32_t kFirstCupti13 = 130000;
// Some calls are made for every operation, and only now and then have work to do.
constexpr int64_t kShortestDriverWorkNs = 50'000;

CUpti_SubscriberHandle subscriber;
DriverCall calls_by_id[CUPTI_DRIVER_TRACE_CBID_SIZE];

// What a call's entry leaves for its exit. Driver calls do not nest.
struct Entered {
  uint32_t correlation;
  int64_t start_ns;
  CUcontext context;
  handles::Identity subject;
  bool captured, is_users, single_out, marker_before;
  bool made_context, loaded_module, is_runtime_call, is_timed;
  int64_t end_ns;
};
thread_local Entered entered;
thread_local bool heard_own_call;

// Counts the live threads that have called the driver, in any recording.
std::atomic<int> calling_threads{0};
struct CallingThread {
  bool is_counted = false;
  void note() {
    if (!std::exchange(is_counted, true)) ++calling_threads;
  }
  ~CallingThread() { calling_threads -= is_counted; }
};
thread_local CallingThread calling_thread;

// One driver call, at its entry or its exit.
struct Call {
  const DriverCall& facts;
  const CUpti_CallbackData& data;

  template <class Value>
  Value argument(size_t offset = 0) const {
    Value value;
    std::memcpy(&value, static_cast<const char*>(data.functionParams) + offset, sizeof value);
    return value;
  }

  CUstream stream() const {
    CUstream handle = nullptr;
    if (facts.stream_at != kAbsent) handle = argument<CUstream>(facts.stream_at);
    if (facts.role == Role::launch_with_config) {
      if (auto* config = argument<const CUlaunchConfig*>()) handle = config->hStream;
    }
    return !handle && facts.per_thread ? CU_STREAM_PER_THREAD : handle;
  }

  int64_t event() const {
    return facts.event_at == kAbsent ? kUnknown : argument<intptr_t>(facts.event_at);
  }

  CUresult& result() const { return *static_cast<CUresult*>(data.functionReturnValue); }
};

// CuPy builds its own kernels with the classes that users do, and prefixes their names.
bool is_users_kernel(const Call& call) {
  if (call.facts.role == Role::graph_launch) return true;
  const char* name = call.data.symbolName;
  if (!this_thread().in_user_kernel || !name) return false;
  return std::strncmp(name, "cupy_", 5) != 0 && std::strncmp(name, "cupyx_", 6) != 0;
}

// What the driver does for the host in such a call, if that is all it does.
std::optional<CallKind> driver_work(Role role) {
  switch (role) {
    case Role::allocate:
    case Role::allocate_pitched:
    case Role::map:
    case Role::prepare_memory:
      return CallKind::allocate;
    case Role::free:
    case Role::unmap:
    case Role::release_memory:
      return CallKind::free;
    case Role::allocate_host:
    case Role::pin:
      return CallKind::allocate_pinned;
    case Role::free_host:
    case Role::unpin:
      return CallKind::free_pinned;
    case Role::load_module:
      return CallKind::load_module;
    default:
      return std::nullopt;
  }
}

HOT void enter_stream_call(const Call& call, Entered& entry) {
  entry.subject = handles::stream(call.stream(), call.data.context);
  entry.captured = handles::is_capturing(call.stream());
}

HOT void enter(const Call& call) {
  calling_thread.note();
  if (Role role = call.facts.role; role <= Role::event_sync || role == Role::event_record) {
    unsigned heeded = backlog::kJournals | backlog::kReader;
    if (role == Role::graph_launch) heeded |= backlog::kQueuedWork;
    backlog::wait_for_room(backlog::Gil::kept, heeded);
  }
  Entered& entry = entered = {};
  entry.correlation = call.data.correlationId;
  entry.context = call.data.context;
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
    case Role::stream_destroy:
      progress_markers::forget_stream(handles::stream(call.argument<CUstream>(), entry.context).id);
      handles::destroy_stream(call.argument<CUstream>(), entry.context);
      break;
    case Role::context_destroy:
      handles::context(call.argument<CUcontext>());
      pc_sampling::stop(call.argument<CUcontext>());
      break;
    case Role::primary_release:
    case Role::primary_reset:
      handles::context(entry.context);
      entry.subject = handles::known_primary_context(call.argument<CUdevice>());
      break;
    case Role::free:
    case Role::free_host:
      // Before the call, as another thread may be given the address as soon as it returns.
      if (!this_thread().in_reporting_allocator) {
        if (call.facts.stream_at != kAbsent) {
          live_memory::remove(call.argument<uintptr_t>(), Level::block);
        }
        live_memory::remove(call.argument<uintptr_t>(), Level::segment);
      }
      break;
    case Role::graph_destroy:
      operands::forget_graph(call.argument<CUgraphExec>());
      break;
    case Role::load_module:
      functions::doubt_handles();
      operands::forget_functions();
      break;
    case Role::unload_module:
      functions::forget_module(call.argument<CUmodule>());
      break;
    case Role::unmap:
      live_memory::unmap(call.argument<uintptr_t>(), call.argument<int64_t>(sizeof(uintptr_t)));
      break;
    default:
      break;
  }
  entry.start_ns = now_ns();
  Role role = call.facts.role;
  entry.is_timed = !entry.captured && (role <= Role::event_sync || driver_work(role));
  if (entry.is_timed) cuda_calls::enter(this_thread().id, entry.start_ns);
}

HOT CallRecord new_record(CallKind kind, handles::Identity subject) {
  CallRecord record;
  record.end_ns = entered.end_ns;
  record.start_ns = entered.start_ns;
  record.correlation = correlations::of_call(entered.correlation);
  record.kind = kind;
  record.context = subject.context;
  record.device = subject.device;
  record.thread = this_thread().id;
  record.stack = stacks::current().id;
  return record;
}

HOT CallRecord stream_record(const Call& call, CallKind kind) {
  // The runtime may create the context only inside the call.
  if (entered.subject.id == kUnknown) {
    entered.subject = handles::stream(call.stream(), call.data.context);
  }
  CallRecord record = new_record(kind, entered.subject);
  record.stream = entered.subject.id;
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
  orders::add({kind, is_device ? waited_context(call) : entered.subject, call.event()});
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
  note_operands(call, kind, new_record(CallKind::launch, {}));
}

void note_graph(const Call& call, CUgraphExec executable) {
  if (!operands::are_recorded()) return;
  note_operands(operands::remember_graph(executable, call.argument<CUgraph>(sizeof(void*))),
                OperandKind::capture, new_record(CallKind::launch, {}));
}

HOT void leave_launch(const Call& call) {
  ThreadState& thread = this_thread();
  int64_t announced = std::exchange(thread.announced_generation, 0);
  bool is_graph = call.facts.role == Role::graph_launch;
  if (call.result()) {
    if (is_graph) return;
    CallRecord refused = new_record(CallKind::launch, handles::context(call.data.context));
    if (call.data.symbolName) refused.name = names::intern(call.data.symbolName);
    return functions::note_refusal(call.facts, call.data.functionParams, refused, call.result());
  }
  functions::Known function;
  if (!is_graph) {
    function = functions::note_launch(call.facts, call.data.functionParams, call.data.symbolName,
                                      entered.is_users);
  }
  if (entered.captured) return note_exposure(call, OperandKind::capture);
  CallRecord record = stream_record(call, is_graph ? CallKind::graph_launch : CallKind::launch);
  record.generation = thread.last_generation = announced ? announced : take_generations(1);
  record.name = function.name;
  record.function = function.id;
  record.marker_before = entered.marker_before;
  record.marker_after = progress_markers::after_launch(call.stream(), entered.subject,
                                                       record.generation, entered.single_out);
  calls.add(record);
  note_operands(call, is_graph ? OperandKind::graph : OperandKind::launch, record);
}

// For a call that hands the GPU's results to the host.
void report_failed_assertions(const Call& call) {
  if (!call.result() && pending_assertions::must_fail_wait(this_thread().id))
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
  if (entered.captured) return note_exposure(call, OperandKind::capture);
  CallRecord record = stream_record(call, kind);
  if (call.facts.direction != Direction::other) {
    auto ends = call.argument<cuMemcpyHtoD_v2_params>();
    if (call.facts.direction == Direction::download) {
      round_trips::note_download(call.argument<void*>(), ends.ByteCount);
    } else if (auto is_returning = round_trips::note_upload(ends.srcHost, ends.ByteCount)) {
      record.returning = *is_returning;
    }
  }
  calls.add(record);
  note_operands(call, OperandKind::copy, record);
  if (order) tell_order(call, order);
}

// CUPTI calls a copy between two contexts of one GPU an ordinary one, and omits its ends.
void leave_peer_copy(const Call& call) {
  if (entered.captured) return note_exposure(call, OperandKind::capture);
  CallRecord record = stream_record(call, CallKind::copy);
  auto ends = call.argument<cuMemcpyPeer_params>();
  record.source_context = static_cast<int32_t>(handles::context(ends.srcContext).id);
  record.target_context = static_cast<int32_t>(handles::context(ends.dstContext).id);
  calls.add(record);
  note_operands(call, OperandKind::copy, record);
}

void note_context(CallKind kind, handles::Identity context, int64_t peer = kUnknown) {
  CallRecord record = new_record(kind, context);
  record.operand = peer;
  calls.add(record);
}

handles::Identity returned_context(const Call& call) {
  bool is_new = std::exchange(entered.made_context, false);
  handles::Identity context = handles::context(*call.argument<CUcontext*>(), is_new);
  if (is_new) note_context(CallKind::create, context);
  return context;
}

void note_memory(const Call& call, uintptr_t address, size_t bytes, Action action) {
  if (this_thread().in_reporting_allocator || !address) return;
  MemoryRecord record;
  record.action = action;
  record.addr = static_cast<int64_t>(address);
  record.bytes = record.requested_bytes = static_cast<int64_t>(bytes);
  bool is_host = call.facts.role == Role::allocate_host;
  bool is_stream_ordered = call.facts.stream_at != kAbsent;
  if (!is_host) record.device = handles::context(call.data.context).device;
  if (is_stream_ordered) {
    // A captured allocation belongs to its graph and has no memory yet.
    if (handles::is_capturing(call.stream())) return;
    record.stream = handles::stream(call.stream(), call.data.context).id;
  }
  std::optional<callers::Caller> caller = callers::of_this_call(is_host);
  Pool unclaimed = is_host ? kPinned : requests::of_this_thread().serving.value_or(kDriver);
  record.pool = caller ? caller->pool : unclaimed;
  requests::note_segment(record);
  if (caller && caller->takes_blocks && is_stream_ordered) requests::note_block(record);
}

[[gnu::noinline]] void leave_after_success(const Call& call) {
  constexpr size_t kSecond = sizeof(void*);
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
    case Role::stream_create:
      handles::stream(*call.argument<CUstream*>(), call.data.context, true);
      return;
    case Role::context_create:
      returned_context(call);
      return;
    case Role::primary_retain:
      return note_context(CallKind::primary_retain, returned_context(call));
    case Role::primary_release:
      return note_context(CallKind::primary_release, entered.subject);
    case Role::primary_reset:
      return note_context(CallKind::primary_reset, entered.subject);
    case Role::context_push:
      return note_context(CallKind::push, handles::context(call.argument<CUcontext>()));
    case Role::context_pop:
      return note_context(CallKind::pop, handles::context(entered.context));
    case Role::context_set:
      // CuPy sets the context that is already current around every copy.
      if (call.argument<CUcontext>() == entered.context) return;
      return note_context(CallKind::set_current, handles::context(call.argument<CUcontext>()));
    case Role::peer_enable:
    case Role::peer_disable:
      return note_context(
          call.facts.role == Role::peer_enable ? CallKind::peer_enable : CallKind::peer_disable,
          handles::context(call.data.context), handles::context(call.argument<CUcontext>()).id);
    case Role::allocate:
    case Role::allocate_host:
      return note_memory(call, *call.argument<uintptr_t*>(), call.argument<size_t>(kSecond),
                         Action::segment_alloc);
    case Role::allocate_pitched: {
      auto pitched = call.argument<cuMemAllocPitch_v2_params>();
      return note_memory(call, *pitched.dptr, *pitched.pPitch * pitched.Height,
                         Action::segment_alloc);
    }
    case Role::map:
      return note_memory(call, call.argument<uintptr_t>(), call.argument<size_t>(kSecond),
                         Action::segment_map);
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

// The runtime makes a context, and the driver loads a module, inside whichever call needs it first.
HOT void note_driver_work(const Call& call) {
  // Libraries free a null pointer to be sure of a context.
  bool frees_nothing = call.facts.role == Role::free && !call.argument<uintptr_t>();
  std::optional<CallKind> kind = driver_work(frees_nothing ? Role::none : call.facts.role);
  if (entered.loaded_module) kind = CallKind::load_module;
  if (entered.made_context) kind = CallKind::create_context;
  if (!kind) return;
  bool may_be_idle = *kind >= CallKind::create_context || call.facts.stream_at != kAbsent;
  if (may_be_idle && entered.end_ns - entered.start_ns < kShortestDriverWorkNs) return;
  // Asking about a context that is new or missing could fail, or describe it too early.
  bool has_context = call.data.context && *kind != CallKind::create_context;
  calls.add(
      new_record(*kind, has_context ? handles::context(call.data.context) : handles::Identity{}));
}

HOT void leave(const Call& call) {
  if (call.result() && std::count(kFatalStatuses.begin(), kFatalStatuses.end(), call.result())) {
    int none = 0;
    fatal_status.compare_exchange_strong(none, call.result());
  }
  // The recording started while this call was under way.
  if (entered.correlation != call.data.correlationId) return;
  entered.end_ns = now_ns();
  if (entered.is_timed) cuda_calls::leave(this_thread().id, entered.end_ns);
  note_driver_work(call);
  switch (call.facts.role) {
    case Role::launch:
    case Role::launch_with_config:
    case Role::graph_launch:
      return leave_launch(call);
    case Role::device_sync:
      return leave_wait(call, new_record(CallKind::device, waited_context(call)), "device");
    case Role::stream_sync:
      return leave_wait(call, stream_record(call, CallKind::stream), "stream");
    case Role::event_sync:
      return leave_wait(call, new_record(CallKind::event, handles::context(call.data.context)),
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

// The driver holds its locks here, so nothing may call it.
void on_resource(CUpti_CallbackId id, CUcontext handle) {
  if (id == CUPTI_CBID_RESOURCE_MODULE_LOADED) {
    entered.loaded_module = true;
    functions::doubt_handles();
    operands::forget_functions();
    return;
  }
  if (id == CUPTI_CBID_RESOURCE_CONTEXT_CREATED) {
    entered.made_context = true;
    return;
  }
  pc_sampling::stop(handle);
  functions::forget_handles();
  CallRecord record = new_record(CallKind::destroy, handles::destroy_context(handle));
  record.start_ns = record.end_ns = now_ns();
  if (record.context != kUnknown) calls.add(record);
}

// CUDA 13's runtime waits for the device through a driver call that CUDA 12's CUPTI does not know.
void on_runtime_device_sync(const CUpti_CallbackData& data) {
  static constexpr DriverCall kFacts{CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize, Role::device_sync};
  Call call{kFacts, data};
  if (data.callbackSite == CUPTI_API_ENTER) {
    enter(call);
    entered.is_runtime_call = true;
  } else if (entered.is_runtime_call) {
    // Else the driver's own call was heard in between, and recorded.
    leave(call);
  }
}

HOT void CUPTIAPI on_callback(void*, CUpti_CallbackDomain domain, CUpti_CallbackId id,
                              const void* raw) {
  if (!recording) return;
  if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
    return on_resource(id, static_cast<const CUpti_ResourceData*>(raw)->context);
  }
  if (domain == CUPTI_CB_DOMAIN_RUNTIME_API && !this_thread().quiet) {
    return on_runtime_device_sync(*static_cast<const CUpti_CallbackData*>(raw));
  }
  if (domain != CUPTI_CB_DOMAIN_DRIVER_API || id >= CUPTI_DRIVER_TRACE_CBID_SIZE) return;
  Call call{calls_by_id[id], *static_cast<const CUpti_CallbackData*>(raw)};
  bool entering = call.data.callbackSite == CUPTI_API_ENTER;
  if (Role role = call.facts.role; role == Role::context_set || role == Role::context_push ||
                                   role == Role::context_pop || role == Role::context_create) {
    handles::note_change_of_context();
  }
  if (!this_thread().quiet) return entering ? enter(call) : leave(call);

  heard_own_call = true;
  // CUPTI reports cudaviz's own copies and launches all the same, so the pairing must know them.
  bool is_work = call.facts.role >= Role::launch && call.facts.role <= Role::blocking_copy;
  if (entering && is_work) {
    CallRecord record;
    record.kind = CallKind::own_work;
    record.correlation = correlations::of_call(call.data.correlationId);
    calls.add(record);
  }
}

}  // namespace

CUptiResult subscribe() {
  CUpti_SubscriberHandle granted;
  if (CUptiResult result = cupti.cuptiSubscribe(&granted, on_callback, nullptr)) return result;
  subscriber = granted;
  correlations::go_on_from_latest();
  // The host may have waited for anything while another profiler had CUPTI.
  if (orders::are_kept()) orders::add({"unheard", {}, kUnknown});
  for (const DriverCall& call : driver_calls()) {
    calls_by_id[call.id] = call;
    // An older CUPTI refuses the calls that it does not know.
    cupti.cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, call.id);
  }
  if (uint32_t version; !cupti.cuptiGetVersion(&version) && version < kFirstCupti13) {
    cupti.cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_RUNTIME_API,
                              CUPTI_RUNTIME_TRACE_CBID_cudaDeviceSynchronize_v3020);
  }
  for (auto id : {CUPTI_CBID_RESOURCE_CONTEXT_CREATED, CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING,
                  CUPTI_CBID_RESOURCE_MODULE_LOADED}) {
    cupti.cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_RESOURCE, id);
  }
  return CUPTI_SUCCESS;
}

void unsubscribe() {
  pc_sampling::stop_all();
  functions::forget_handles();
  if (subscriber) cupti.cuptiUnsubscribe(std::exchange(subscriber, nullptr));
  handles::reset(false);
  cuda_calls::forget();
  operands::reset();
}

bool still_come() {
  ScopedIncrement quiet(this_thread().quiet);
  // Twice, as CUPTI may put off its end until a call has returned.
  for (int round = 0; round < 2; ++round) {
    heard_own_call = false;
    driver.cuStreamQuery(CU_STREAM_LEGACY);
  }
  return heard_own_call;
}

bool has_other_calling_thread() { return calling_threads > calling_thread.is_counted; }

bool subscribed() { return subscriber != nullptr; }

}  // namespace cudaviz::callbacks
