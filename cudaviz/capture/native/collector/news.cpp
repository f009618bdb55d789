#include "collector/news.h"

#include <algorithm>

namespace cudaviz {
namespace {

constexpr size_t kLatestKernels = 16'384, kLatestKernelsAfterAnAssertion = 16 * kLatestKernels;
constexpr size_t kMostUntimed = 20'000, kMostWaits = 4096;
// The code of a kernel that is shorter, or has one warp, decides no figure and no finding.
constexpr int64_t kShortestTellingNs = 15'000, kWarp = 32;

bool is_telling(const ActivityRecord& ran) {
  if (ran.end_ns - ran.start_ns < kShortestTellingNs) return false;
  return 1.0 * ran.grid_x * ran.grid_y * ran.grid_z * ran.block_x * ran.block_y * ran.block_z >
         kWarp;
}

void keep_latest(std::deque<WorkRecord>& kernels, size_t most) {
  while (kernels.size() > most) kernels.pop_front();
}

void note_wait(std::map<int64_t, int64_t>& waited, int64_t id, int64_t start_ns) {
  waited[id] = start_ns;
  if (waited.size() <= kMostWaits) return;
  waited.erase(std::min_element(waited.begin(), waited.end(),
                                [](auto one, auto other) { return one.second < other.second; }));
}

}  // namespace

void News::add(const Drain& drain, const Decoder::Decoded& decoded, bool has_failed_assertion) {
  for (const FunctionRecord& function : drain.functions) {
    if (function.users_module) functions.push_back(function);
  }
  size_t most = has_failed_assertion || suspects ? kLatestKernelsAfterAnAssertion : kLatestKernels;
  for (const WorkRecord& kernel : decoded.kernels) {
    if (is_telling(kernel.activity)) long_functions.insert(kernel.call.function);
    kernels.push_back(kernel);
    keep_latest(kernels, most);
  }
  if (suspects || has_failed_assertion) {
    suspects = std::min(suspects + decoded.kernels.size(), kernels.size());
  }
  for (const MemoryRecord& change : drain.memory.changes) {
    if (change.action == Action::segment_map) mappings.emplace(change.pool, change.device);
  }
  refusals.insert(refusals.end(), drain.refusals.begin(), drain.refusals.end());
  places.insert(places.end(), decoded.places.begin(), decoded.places.end());
}

void Clues::add(const Drain& drain, const Decoder::Decoded& decoded) {
  for (const WorkRecord& kernel : decoded.kernels) {
    if (!kernel.activity.end_ns) untimed.push_back(kernel);
  }
  keep_latest(untimed, kMostUntimed);
  int64_t first_ns = first_stack ? INT64_MIN : INT64_MAX;
  for (const CallRecord& call : drain.calls) {
    if (call.stack && call.start_ns < first_ns) first_ns = call.start_ns, first_stack = call.stack;
    if (call.failed) continue;
    if (call.kind == CallKind::stream) note_wait(waited_streams, call.stream, call.start_ns);
    if (call.kind == CallKind::device) note_wait(waited_contexts, call.context, call.start_ns);
  }
}

}  // namespace cudaviz
