#include "cuda/handles.h"

#include <unistd.h>

#include <map>
#include <optional>
#include <tuple>

#include "core/journal.h"

namespace cudaviz::handles {
namespace {

// A default stream's handle means a different stream in each context, or on each thread.
using Key = std::tuple<void*, CUcontext, int32_t>;

struct State {
  LeafMutex mutex;
  std::map<Key, ResourceRecord> known;
  std::atomic<bool> with_cupti{false};
  std::atomic<uint64_t> epoch{1};
  std::atomic<int> captures{0};
  // A capture that began before the recording was not counted.
  std::atomic<bool> older_capture{false};
  std::atomic<int> context_waits{0};
};
State& state = *new State;

struct LastStream {
  CUstream handle;
  CUcontext current;
  uint64_t epoch;
  Identity found;
};
thread_local LastStream last_stream;

struct LastContext {
  CUcontext handle;
  int device;
  uint64_t epoch;
};
thread_local LastContext last_context;

Identity identity(const ResourceRecord& record) {
  bool has_flags = record.creation_flags != kUnknown;
  return {record.id, record.context, record.device, record.kind == ResourceKind::legacy,
          has_flags && (record.creation_flags & CU_STREAM_NON_BLOCKING)};
}

Key context_key(CUcontext handle) { return {nullptr, handle, 0}; }

Key stream_key(CUstream handle, CUcontext current) {
  if (!handle || handle == CU_STREAM_LEGACY) return {CU_STREAM_LEGACY, current, 0};
  if (handle == CU_STREAM_PER_THREAD) return {handle, current, this_thread().id};
  return {handle, nullptr, 0};
}

std::optional<ResourceRecord> find(const Key& key) {
  std::lock_guard lock(state.mutex);
  auto found = state.known.find(key);
  if (found == state.known.end()) return std::nullopt;
  return found->second;
}

Identity remember(const Key& key, const ResourceRecord& record) {
  {
    std::lock_guard lock(state.mutex);
    state.known[key] = record;
  }
  resources.add(record);
  return identity(record);
}

CUcontext current_handle() {
  CUcontext current = nullptr;
  if (driver.loaded) driver.cuCtxGetCurrent(&current);
  return current;
}

bool is_primary(CUcontext handle, CUdevice device) {
  unsigned flags;
  int active = 0;
  CUcontext primary = nullptr;
  // Retaining an inactive primary context would create it.
  if (driver.cuDevicePrimaryCtxGetState(device, &flags, &active) || !active) return false;
  if (driver.cuDevicePrimaryCtxRetain(&primary, device)) return false;
  driver.cuDevicePrimaryCtxRelease_v2(device);
  return primary == handle;
}

void describe_context(CUcontext handle, ResourceRecord& record) {
  record.kind = ResourceKind::context;
  if (uint32_t id; state.with_cupti && !cupti.cuptiGetContextId(handle, &id)) record.cupti_id = id;
  if (driver.cuCtxPushCurrent_v2(handle)) return;
  if (CUdevice device; !driver.cuCtxGetDevice(&device)) {
    record.device = static_cast<int16_t>(device);
    if (is_primary(handle, device)) record.kind = ResourceKind::primary_context;
  }
  if (unsigned flags; !driver.cuCtxGetFlags(&flags)) record.creation_flags = flags;
  driver.cuCtxPopCurrent_v2(&handle);
}

void describe_stream(CUstream handle, CUcontext owner, ResourceRecord& record) {
  if (handle == CU_STREAM_PER_THREAD) {
    record.kind = ResourceKind::per_thread;
  } else if (!handle || handle == CU_STREAM_LEGACY) {
    record.kind = ResourceKind::legacy;
    record.handle = 0;
  } else {
    driver.cuStreamGetCtx(handle, &owner);
  }
  Identity home = context(owner);
  record.context = home.id;
  record.device = home.device;
  driver.cuStreamGetPriority(handle, &record.priority);
  if (unsigned flags; !driver.cuStreamGetFlags(handle, &flags)) record.creation_flags = flags;
  if (uint32_t id; state.with_cupti && !cupti.cuptiGetStreamIdEx(owner, handle, 0, &id)) {
    record.cupti_id = id;
  }
}

ResourceRecord new_record(void* handle, unsigned long long id, bool just_created) {
  ResourceRecord record;
  record.id = static_cast<int64_t>(id);
  record.handle = reinterpret_cast<intptr_t>(handle);
  if (just_created) record.created_ns = now_ns();
  return record;
}

[[gnu::noinline]] Identity look_up_stream(CUstream handle, CUcontext current, bool just_created) {
  Key key = stream_key(handle, current);
  auto known = find(key);
  if (known && state.with_cupti && !just_created) return identity(*known);

  ScopedIncrement quiet(this_thread().quiet);
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  unsigned long long id;
  if (driver.cuStreamIsCapturing(handle, &capture)) return {};
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    if (state.with_cupti && !state.captures) state.older_capture = true;
    return known ? identity(*known) : Identity{};
  }
  if (driver.cuStreamGetId(handle, &id)) return {};
  if (known && known->id == static_cast<int64_t>(id)) return identity(*known);
  ResourceRecord record = new_record(handle, id, just_created);
  describe_stream(handle, current, record);
  return remember(key, record);
}

void rename(const Key& key, uint32_t name) {
  if (auto record = find(key)) {
    record->name = name;
    remember(key, *record);
  }
}

}  // namespace

void reset(bool with_cupti) {
  std::lock_guard lock(state.mutex);
  state.known.clear();
  state.with_cupti = with_cupti;
  state.captures = 0;
  state.older_capture = false;
  ++state.epoch;
}

Identity context(CUcontext handle, bool just_created) {
  if (!handle) return {};
  auto known = find(context_key(handle));
  if (known && state.with_cupti) return identity(*known);

  ScopedIncrement quiet(this_thread().quiet);
  unsigned long long id;
  if (driver.cuCtxGetId(handle, &id)) return {};
  if (known && known->id == static_cast<int64_t>(id)) return identity(*known);
  ResourceRecord record = new_record(handle, id, just_created);
  record.context = record.id;
  describe_context(handle, record);
  return remember(context_key(handle), record);
}

HOT Identity stream(CUstream handle, CUcontext current, bool just_created) {
  if (!driver.loaded) return {};
  LastStream& last = located(last_stream);
  uint64_t epoch = state.epoch.load(std::memory_order_relaxed);
  if (last.handle == handle && last.current == current && last.epoch == epoch && !just_created) {
    return last.found;
  }
  Identity found = look_up_stream(handle, current, just_created);
  if (state.with_cupti && found.id != kUnknown) {
    last = {handle, current, epoch, found};
  }
  return found;
}

Identity current_context() { return context(current_handle()); }

RefusalRecord refusal_on_current_device() {
  RefusalRecord facts;
  ScopedIncrement quiet(this_thread().quiet);
  if (size_t free, total; driver.loaded && !driver.cuMemGetInfo_v2(&free, &total)) {
    facts.device_free_bytes = static_cast<int64_t>(free);
    facts.device_total_bytes = static_cast<int64_t>(total);
  }
  return facts;
}

Identity stream_in_current_context(CUstream handle) { return stream(handle, current_handle()); }

HOT int64_t stream_id_on(int device, CUstream handle) {
  LastContext& last = located(last_context);
  uint64_t epoch = state.epoch.load(std::memory_order_relaxed);
  if (!last.handle || last.device != device || last.epoch != epoch || !state.with_cupti) {
    last = {current_handle(), device, epoch};
  }
  return stream(handle, last.handle).id;
}

void note_change_of_context() { last_context.handle = nullptr; }

Identity known_primary_context(CUdevice device) {
  std::lock_guard lock(state.mutex);
  for (const auto& [key, record] : state.known) {
    if (record.kind == ResourceKind::primary_context && record.device == device) {
      return identity(record);
    }
  }
  return {kUnknown, kUnknown, static_cast<int16_t>(device)};
}

void destroy_stream(CUstream handle, CUcontext current) {
  Key key = stream_key(handle, current);
  auto record = find(key);
  if (!record || record->kind != ResourceKind::created) return;
  {
    std::lock_guard lock(state.mutex);
    state.known.erase(key);
    ++state.epoch;
  }
  record->destroyed_ns = now_ns();
  resources.add(*record);
}

Identity destroy_context(CUcontext handle) {
  auto dying = find(context_key(handle));
  if (!dying) return {};
  std::vector<ResourceRecord> gone;
  {
    std::lock_guard lock(state.mutex);
    for (auto entry = state.known.begin(); entry != state.known.end();) {
      if (entry->second.context != dying->id) {
        ++entry;
        continue;
      }
      gone.push_back(entry->second);
      gone.back().destroyed_ns = now_ns();
      entry = state.known.erase(entry);
    }
    ++state.epoch;
  }
  resources.add(gone);
  return identity(*dying);
}

void name_stream(CUstream handle, uint32_t name) {
  CUcontext current = current_handle();
  stream(handle, current);
  rename(stream_key(handle, current), name);
}

void name_context(CUcontext handle, uint32_t name) {
  if (!driver.loaded) return;
  context(handle);
  rename(context_key(handle), name);
}

// Each side announces itself before it looks for the other, so at least one of them gives way.
void capture_begins() {
  // A wait harms only the captures that it finds as it enters the driver, and may never end.
  constexpr int kNaps = 1000, kNapUs = 100;
  ++state.captures;
  for (int nap = 0; nap < kNaps && state.context_waits; ++nap) usleep(kNapUs);
}

std::optional<int> wait_for_contexts(const std::vector<CUcontext>& contexts) {
  ScopedIncrement quiet(this_thread().quiet);
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  driver.cuThreadExchangeStreamCaptureMode(&mode);
  int first_failure = 0;
  for (CUcontext context : contexts) {
    CUresult status = driver.cuCtxPushCurrent_v2(context);
    if (status == CUDA_SUCCESS) {
      ++state.context_waits;
      bool is_forbidden = any_capture();
      if (!is_forbidden) status = driver.cuCtxSynchronize();
      --state.context_waits;
      driver.cuCtxPopCurrent_v2(&context);
      if (is_forbidden) return std::nullopt;
    }
    if (!first_failure) first_failure = status;
  }
  return first_failure;
}

void capture_ended() {
  if (state.captures.fetch_sub(1) > 0) return;
  ++state.captures;
  state.older_capture = false;
}

bool any_capture() { return state.captures > 0 || state.older_capture; }

bool is_capturing(CUstream handle) {
  if (!any_capture()) return false;
  ScopedIncrement quiet(this_thread().quiet);
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  return driver.cuStreamIsCapturing(handle, &capture) || capture != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace cudaviz::handles
