#include "decoding/drain.h"

#include "core/journal.h"
#include "cuda/activity.h"
#include "cuda/nvtx.h"
#include "sampling/sampler.h"

namespace cudaviz {
namespace {

LeafMutex& emitted_mutex = *new LeafMutex;
Batch& emitted_rows = *new Batch;
auto& named_threads = *new Journal<std::pair<int32_t, std::string>>;

}  // namespace

// Each journal is taken after those that refer to it, so that no reference dangles.
void Drain::refill(bool with_live, bool with_samples) {
  backlog::clear();
  {
    std::lock_guard lock(emitted_mutex);
    emitted = std::exchange(emitted_rows, {});
  }
  samples = with_samples ? sampler::take() : std::vector<SampleRecord>{};
  cudaviz::activities.take(activities);
  cudaviz::calls.take(calls);
  new_functions.take(functions);
  cudaviz::refused_launches.take(refused_launches);
  cudaviz::ranges.take(ranges);
  open_ranges = nvtx::open_ranges();
  cudaviz::refusals.take(refusals);
  live_memory::take(with_live, memory);
  cudaviz::resources.take(resources);
  named_threads.take(thread_names);
  names = names::take_new();
  frames = stacks::take_new();
  lost = activity::take_lost_count();
}

void emit(const Table& rows) {
  std::lock_guard lock(emitted_mutex);
  emitted_rows.add(rows);
  backlog::note(emitted_rows.rows());
}

void name_thread(int32_t thread, std::string name) { named_threads.add({thread, std::move(name)}); }

}  // namespace cudaviz
