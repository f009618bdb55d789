#include "cuda/resource_calls.h"

#include <utility>

#include "core/journal.h"
#include "core/live_memory.h"
#include "core/requests.h"
#include "cuda/callers.h"
#include "debugging/progress_markers.h"
#include "kernels/functions.h"
#include "kernels/handle_cache.h"
#include "kernels/pc_sampling.h"

namespace cudaviz::resource_calls {
namespace {

using Call = HeardCall;

const Pool kDriver = live_memory::pool_id("driver"), kPinned = live_memory::pool_id("pinned");

// Some calls are made for every operation, and only now and then have work to do.
constexpr int64_t kShortestDriverWorkNs = 50'000;

void note_context(const Call& call, CallKind kind, handles::Identity context,
                  int64_t peer = kUnknown) {
  CallRecord record = call.new_record(kind, context);
  record.operand = peer;
  calls.add(record);
}

handles::Identity returned_context(const Call& call) {
  bool is_new = std::exchange(call.entry.made_context, false);
  handles::Identity context = handles::context(*call.argument<CUcontext*>(), is_new);
  if (is_new) note_context(call, CallKind::create, context);
  return context;
}

void note_memory(const Call& call, uintptr_t address, size_t bytes, Action action) {
  if (call.thread.in_reporting_allocator || !address) return;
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
    case Role::stream_create:
      handles::stream(*call.argument<CUstream*>(), call.data.context, true);
      return;
    case Role::context_create:
      returned_context(call);
      return;
    case Role::primary_retain:
      return note_context(call, CallKind::primary_retain, returned_context(call));
    case Role::primary_release:
      return note_context(call, CallKind::primary_release, call.entry.subject);
    case Role::primary_reset:
      return note_context(call, CallKind::primary_reset, call.entry.subject);
    case Role::context_push:
      return note_context(call, CallKind::push, handles::context(call.argument<CUcontext>()));
    case Role::context_pop:
      return note_context(call, CallKind::pop, handles::context(call.entry.context));
    case Role::context_set:
      // CuPy sets the context that is already current around every copy.
      if (call.argument<CUcontext>() == call.entry.context) return;
      return note_context(call, CallKind::set_current,
                          handles::context(call.argument<CUcontext>()));
    case Role::peer_enable:
    case Role::peer_disable:
      return note_context(
          call,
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
    default:
      return;
  }
}

// The runtime makes a context, and the driver loads a module, inside whichever call needs it first.
HOT void note_driver_work(const Call& call) {
  // Libraries free a null pointer to be sure of a context.
  bool frees_nothing = call.facts.role == Role::free && !call.argument<uintptr_t>();
  std::optional<CallKind> kind = driver_work(frees_nothing ? Role::none : call.facts.role);
  if (call.entry.loaded_module) kind = CallKind::load_module;
  if (call.entry.made_context) kind = CallKind::create_context;
  if (!kind) return;
  bool may_be_idle = *kind >= CallKind::create_context || call.facts.stream_at != kAbsent;
  if (may_be_idle && call.entry.end_ns - call.entry.start_ns < kShortestDriverWorkNs) return;
  // Asking about a context that is new or missing could fail, or describe it too early.
  bool has_context = call.data.context && *kind != CallKind::create_context;
  calls.add(call.new_record(
      *kind, has_context ? handles::context(call.data.context) : handles::Identity{}));
}

}  // namespace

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
    case Role::find_function:
      return CallKind::load_module;
    default:
      return std::nullopt;
  }
}

HOT void enter(const Call& call) {
  Entered& entry = call.entry;
  switch (call.facts.role) {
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
      if (!call.thread.in_reporting_allocator) {
        if (call.facts.stream_at != kAbsent) {
          live_memory::remove(call.argument<uintptr_t>(), Level::block);
        }
        live_memory::remove(call.argument<uintptr_t>(), Level::segment);
      }
      break;
    case Role::load_module:
    case Role::unload_library:
      doubt_handles();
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
}

HOT void leave(const Call& call) {
  note_driver_work(call);
  if (call.facts.role >= Role::stream_create && !call.result()) leave_after_success(call);
}

void note_destroyed_context(CUcontext handle) {
  pc_sampling::stop(handle);
  functions::forget_handles();
  CallRecord record =
      call_record(CallKind::destroy, handles::destroy_context(handle), this_thread().id);
  record.start_ns = record.end_ns = now_ns();
  if (record.context != kUnknown) calls.add(record);
}

}  // namespace cudaviz::resource_calls
