#include "cuda/callbacks.h"

#include <algorithm>
#include <utility>

#include "core/journal.h"
#include "cuda/operands.h"
#include "cuda/orders.h"
#include "cuda/resource_calls.h"
#include "cuda/work_calls.h"
#include "kernels/functions.h"
#include "kernels/handle_cache.h"
#include "kernels/pc_sampling.h"
#include "sampling/cuda_calls.h"

namespace cudaviz::callbacks {

std::atomic<int> fatal_status{0};

namespace {

constexpr uint32_t kFirstCupti13 = 130000;

CUpti_SubscriberHandle subscriber;
DriverCall calls_by_id[CUPTI_DRIVER_TRACE_CBID_SIZE];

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

HOT void enter(const HeardCall& call) {
  calling_thread.note();
  Role role = call.facts.role;
  if (role <= Role::event_sync || role == Role::event_record) {
    unsigned heeded = backlog::kJournals | backlog::kReader;
    if (role == Role::graph_launch) heeded |= backlog::kQueuedWork;
    backlog::wait_for_room(backlog::Gil::kept, heeded);
  }
  Entered& entry = call.entry = {};
  entry.correlation = call.data.correlationId;
  entry.context = call.data.context;
  work_calls::enter(call);
  resource_calls::enter(call);
  entry.start_ns = now_ns();
  entry.is_timed =
      !entry.captured && (role <= Role::event_sync || resource_calls::driver_work(role));
  if (entry.is_timed) cuda_calls::enter(call.thread.id, entry.start_ns);
}

HOT void leave(const HeardCall& call) {
  if (call.result() && std::count(kFatalStatuses.begin(), kFatalStatuses.end(), call.result())) {
    int none = 0;
    fatal_status.compare_exchange_strong(none, call.result());
  }
  // The recording started while this call was under way.
  if (call.entry.correlation != call.data.correlationId) return;
  call.entry.end_ns = now_ns();
  if (call.entry.is_timed) cuda_calls::leave(call.thread.id, call.entry.end_ns);
  resource_calls::leave(call);
  work_calls::leave(call);
}

// The driver holds its locks here, so nothing may call it.
void on_resource(CUpti_CallbackId id, CUcontext handle) {
  switch (id) {
    case CUPTI_CBID_RESOURCE_MODULE_LOADED:
      entered.loaded_module = true;
      return doubt_handles();
    case CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING:
      return doubt_handles();
    case CUPTI_CBID_RESOURCE_CONTEXT_CREATED:
      entered.made_context = true;
      return;
    default:
      resource_calls::note_destroyed_context(handle);
  }
}

// CUDA 13's runtime waits for the device through a driver call that CUDA 12's CUPTI does not know.
void on_runtime_device_sync(const CUpti_CallbackData& data) {
  static constexpr DriverCall kFacts{CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize, Role::device_sync};
  HeardCall call{kFacts, data, entered, this_thread()};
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
  HeardCall call{calls_by_id[id], *static_cast<const CUpti_CallbackData*>(raw), located(entered),
                 this_thread()};
  bool entering = call.data.callbackSite == CUPTI_API_ENTER;
  if (Role role = call.facts.role; role == Role::context_set || role == Role::context_push ||
                                   role == Role::context_pop || role == Role::context_create) {
    handles::note_change_of_context();
  }
  if (!call.thread.quiet) return entering ? enter(call) : leave(call);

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
                  CUPTI_CBID_RESOURCE_MODULE_LOADED, CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING}) {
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
