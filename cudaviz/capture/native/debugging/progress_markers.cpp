#include "debugging/progress_markers.h"

#include <sys/mman.h>

#include <utility>

#include "core/process.h"

namespace cudaviz::progress_markers {
namespace {

constexpr int kLaunchesAMarker = 16;
// A marker holds only the low bits of its generation, so waits must not put the next off for ever.
constexpr int kMostWaitsAMarker = 1000;
constexpr size_t kSlots = 4096;

// A context's slots. Queued writes may land at any later time, so a page is never unmapped.
struct Page {
  volatile uint32_t* slots = nullptr;
  CUdeviceptr device_address = 0;
  size_t next_slot = 0;
  std::unordered_map<size_t, int64_t> stream_of_slot;
};

struct Trail {
  CUdeviceptr slot = 0;
  int64_t last_generation = 0;
  bool ends_in_marker = true;
  // Since the last marker or the last wait, which tells as much.
  int doubtful_launches = 0;
  unsigned waits = 0;
};

struct State {
  LeafMutex mutex;
  std::unordered_map<int64_t, Page> pages;
  std::unordered_map<int64_t, Trail> trails;
};
State& state = *new State;

Page map_page() {
  constexpr size_t kBytes = kSlots * sizeof(uint32_t);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return {};
  // In the default mode this would invalidate a graph capture on another thread.
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  driver.cuThreadExchangeStreamCaptureMode(&mode);
  Page page;
  if (!driver.cuMemHostRegister_v2(memory, kBytes, CU_MEMHOSTREGISTER_DEVICEMAP) &&
      !driver.cuMemHostGetDevicePointer_v2(&page.device_address, memory, 0)) {
    page.slots = static_cast<uint32_t*>(memory);
  }
  driver.cuThreadExchangeStreamCaptureMode(&mode);
  return page;
}

// 0 if the context has no page.
CUdeviceptr slot_of(handles::Identity stream) {
  std::unique_lock lock(state.mutex);
  if (CUdeviceptr slot = state.trails[stream.id].slot) return slot;
  if (!state.pages.count(stream.context)) {
    lock.unlock();
    Page page = map_page();
    lock.lock();
    state.pages.emplace(stream.context, std::move(page));
  }
  Page& page = state.pages[stream.context];
  if (!page.slots) return 0;
  size_t index = page.next_slot++ % kSlots;
  if (auto earlier = page.stream_of_slot.find(index); earlier != page.stream_of_slot.end()) {
    state.trails.erase(earlier->second);
  }
  page.slots[index] = 0;
  page.stream_of_slot[index] = stream.id;
  return state.trails[stream.id].slot = page.device_address + index * sizeof(uint32_t);
}

bool write(CUstream handle, handles::Identity stream, int64_t generation) {
  ScopedIncrement quiet(this_thread().quiet);
  // In a graph the write would be replayed, with a stale generation.
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  if (driver.cuStreamIsCapturing(handle, &capture) || capture) return false;
  CUdeviceptr slot = slot_of(stream);
  return slot && !driver.cuStreamWriteValue32_v2(handle, slot, static_cast<uint32_t>(generation),
                                                 CU_STREAM_WRITE_VALUE_DEFAULT);
}

bool drop(CUstream handle, handles::Identity stream, int64_t generation) {
  if (write(handle, stream, generation)) return true;
  // Or the next launch would count on a marker that is not there.
  std::lock_guard lock(state.mutex);
  state.trails[stream.id].ends_in_marker = false;
  return false;
}

}  // namespace

bool before_launch(CUstream handle, handles::Identity stream, bool single_out) {
  if (!single_out || stream.id == kUnknown) return false;
  int64_t previous;
  {
    std::lock_guard lock(state.mutex);
    Trail& trail = state.trails[stream.id];
    if (std::exchange(trail.ends_in_marker, true)) return true;
    trail.doubtful_launches = 0;
    previous = trail.last_generation;
  }
  return drop(handle, stream, previous);
}

HOT bool after_launch(CUstream handle, handles::Identity stream, int64_t generation,
                      bool single_out) {
  if (stream.id == kUnknown) return false;
  {
    std::lock_guard lock(state.mutex);
    Trail& trail = state.trails[stream.id];
    trail.last_generation = generation;
    trail.ends_in_marker = single_out || ++trail.doubtful_launches >= kLaunchesAMarker;
    if (!trail.ends_in_marker) return false;
    trail.doubtful_launches = 0;
  }
  return drop(handle, stream, generation);
}

void note_wait(int64_t stream) {
  std::lock_guard lock(state.mutex);
  auto trail = state.trails.find(stream);
  if (trail == state.trails.end()) return;
  bool is_overdue = ++trail->second.waits % kMostWaitsAMarker == 0;
  trail->second.doubtful_launches = is_overdue ? kLaunchesAMarker : 0;
}

std::unordered_map<int64_t, uint32_t> progress() {
  std::unordered_map<int64_t, uint32_t> finished;
  std::lock_guard lock(state.mutex);
  for (const auto& [context, page] : state.pages) {
    for (auto [index, stream] : page.stream_of_slot) {
      if (uint32_t generation = page.slots[index]) finished[stream] = generation;
    }
  }
  return finished;
}

void forget_stream(int64_t stream) {
  std::lock_guard lock(state.mutex);
  state.trails.erase(stream);
}

void reset() {
  std::lock_guard lock(state.mutex);
  state.trails.clear();
  for (auto& [context, page] : state.pages) page.stream_of_slot.clear();
}

}  // namespace cudaviz::progress_markers
