// Receives NVTX ranges and names. At its first NVTX call, each library loads the file named by
// NVTX_INJECTION64_PATH and calls the function at the end of this one. CUPTI could take that
// place, but not once it has been finalised, nor where another profiler holds it.
#include "cuda/nvtx.h"

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <deque>
#include <map>

#include "core/journal.h"
#include "core/stacks.h"
#include "cuda/handles.h"

namespace cudaviz {
namespace {

constexpr int kMaxNesting = 128;
constexpr size_t kMaxStartedRanges = 1 << 16;

struct OpenRange {
  std::string name;
  int64_t start_ns;
  uint32_t stack;
  uint64_t recording_number;
};

struct State {
  LeafMutex mutex;
  // Libraries keep domain and string handles for good, so these outlive any recording.
  std::deque<std::string> registered;
  std::map<std::pair<int32_t, const void*>, std::vector<OpenRange>> pushed;
  std::unordered_map<nvtxRangeId_t, OpenRange> started;
  nvtxRangeId_t next_id = 1;
};
State& state = *new State;
thread_local uint64_t heard;

const std::string* register_text(const char* text) {
  std::lock_guard lock(state.mutex);
  return &state.registered.emplace_back(text ? text : "");
}

std::string label(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* attributes) {
  std::string name = domain ? *reinterpret_cast<const std::string*>(domain) + ": " : "";
  if (!attributes) return name;
  const nvtxMessageValue_t& message = attributes->message;
  if (attributes->messageType == NVTX_MESSAGE_TYPE_ASCII && message.ascii) name += message.ascii;
  if (attributes->messageType == NVTX_MESSAGE_TYPE_REGISTERED && message.registered) {
    name += *reinterpret_cast<const std::string*>(message.registered);
  }
  return name;
}

OpenRange open_range(std::string name) {
  return {std::move(name), now_ns(), stacks::current().id, recording_number};
}

void close_range(const OpenRange& range) {
  if (!recording || range.recording_number != recording_number) return;
  ranges.add({range.start_ns, now_ns(), range.stack, names::intern(range.name), this_thread().id});
}

int push(nvtxDomainHandle_t domain, std::string name) {
  ++heard;
  OpenRange range = open_range(std::move(name));
  int32_t thread = this_thread().id;
  std::lock_guard lock(state.mutex);
  auto& open = state.pushed[{thread, domain}];
  // A program that never pops must not grow this without end.
  if (open.size() >= kMaxNesting) open.erase(open.begin());
  open.push_back(std::move(range));
  return static_cast<int>(open.size()) - 1;
}

// What NVTX itself returns when no tool listens.
constexpr int kNotTracked = NVTX_NO_PUSH_POP_TRACKING;

int pop_in(nvtxDomainHandle_t domain) {
  ++heard;
  if (!recording) return kNotTracked;
  int32_t thread = this_thread().id;
  std::unique_lock lock(state.mutex);
  auto found = state.pushed.find({thread, domain});
  if (found == state.pushed.end()) return kNotTracked;
  OpenRange range = std::move(found->second.back());
  found->second.pop_back();
  int level = static_cast<int>(found->second.size());
  if (!level) state.pushed.erase(found);
  lock.unlock();
  close_range(range);
  return level;
}

nvtxRangeId_t start(std::string name) {
  ++heard;
  OpenRange range = open_range(std::move(name));
  std::lock_guard lock(state.mutex);
  if (state.started.size() >= kMaxStartedRanges) state.started.erase(state.started.begin());
  state.started.emplace(state.next_id, std::move(range));
  return state.next_id++;
}

void end(nvtxRangeId_t id) {
  ++heard;
  std::unique_lock lock(state.mutex);
  auto range = state.started.extract(id);
  lock.unlock();
  if (range) close_range(range.mapped());
}

using Attributes = const nvtxEventAttributes_t*;

int push_in(nvtxDomainHandle_t domain, Attributes attributes) {
  return recording ? push(domain, label(domain, attributes)) : kNotTracked;
}
int push_attributes(Attributes attributes) { return push_in(nullptr, attributes); }
int push_text(const char* name) { return recording && name ? push(nullptr, name) : kNotTracked; }
int pop() { return pop_in(nullptr); }

nvtxRangeId_t start_in(nvtxDomainHandle_t domain, Attributes attributes) {
  return recording ? start(label(domain, attributes)) : 0;
}
nvtxRangeId_t start_attributes(Attributes attributes) { return start_in(nullptr, attributes); }
nvtxRangeId_t start_text(const char* name) { return recording && name ? start(name) : 0; }
void end_in(nvtxDomainHandle_t, nvtxRangeId_t id) { end(id); }

const void* register_string(nvtxDomainHandle_t, const char* text) { return register_text(text); }

void name_context(CUcontext context, const char* name) {
  if (recording && name) handles::name_context(context, names::intern(name));
}
void name_stream(CUstream stream, const char* name) {
  if (recording && name) handles::name_stream(stream, names::intern(name));
}

template <class Function>
void attach(const NvtxExportTableCallbacks& callbacks, NvtxCallbackModule module, unsigned id,
            Function* function) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  if (callbacks.GetModuleFunctionTable(module, &table, &size) && id <= size && table[id]) {
    *table[id] = reinterpret_cast<NvtxFunctionPointer>(function);
  }
}

void attach_all(const NvtxExportTableCallbacks& callbacks) {
#define ATTACH(module, name, function) \
  attach(callbacks, NVTX_CB_MODULE_##module, NVTX_CBID_##module##_##name, function)
  ATTACH(CORE, RangePushA, push_text);
  ATTACH(CORE, RangePushEx, push_attributes);
  ATTACH(CORE, RangePop, pop);
  ATTACH(CORE, RangeStartA, start_text);
  ATTACH(CORE, RangeStartEx, start_attributes);
  ATTACH(CORE, RangeEnd, end);
  ATTACH(CORE2, DomainRangePushEx, push_in);
  ATTACH(CORE2, DomainRangePop, pop_in);
  ATTACH(CORE2, DomainRangeStartEx, start_in);
  ATTACH(CORE2, DomainRangeEnd, end_in);
  ATTACH(CORE2, DomainCreateA, register_text);
  ATTACH(CORE2, DomainRegisterStringA, register_string);
  ATTACH(CUDA, NameCuContextA, name_context);
  ATTACH(CUDA, NameCuStreamA, name_stream);
  ATTACH(CUDART, NameCudaStreamA, name_stream);
#undef ATTACH
}

}  // namespace

std::vector<RangeRecord> nvtx::open_ranges() {
  std::vector<std::pair<int32_t, OpenRange>> found;
  {
    std::lock_guard lock(state.mutex);
    for (const auto& [key, pushed] : state.pushed) {
      for (const auto& range : pushed) found.emplace_back(key.first, range);
    }
  }
  std::vector<RangeRecord> open;
  for (const auto& [thread, range] : found) {
    if (range.recording_number != recording_number) continue;
    open.push_back({range.start_ns, kUnknown, range.stack, names::intern(range.name), thread});
  }
  return open;
}

uint64_t nvtx::calls_heard() { return heard; }
void nvtx::push_range(std::string name) { push_text(name.c_str()); }
void nvtx::pop_range() { pop(); }
uint64_t nvtx::start_range(std::string name) { return start_text(name.c_str()); }
void nvtx::end_range(uint64_t id) { end(id); }

}  // namespace cudaviz

extern "C" __attribute__((visibility("default"))) int InitializeInjectionNvtx2(
    NvtxGetExportTableFunc_t get_table) {
  auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
  if (callbacks) cudaviz::attach_all(*callbacks);
  return callbacks != nullptr;
}
