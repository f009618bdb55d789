#include "core/gil_yield.h"

#include <Python.h>
#include <unistd.h>

#include "core/process.h"

namespace cudaviz::gil_yield {
namespace {

// Longer than a CuPy operation takes between two launches.
constexpr int64_t kQuietNs = 200'000;
constexpr useconds_t kNapUs = 50;

std::atomic<int64_t> last_call_ns{0};
thread_local int64_t deadline_ns;

bool should_yield() {
  int64_t now = now_ns();
  return now < deadline_ns && now - last_call_ns.load(std::memory_order_relaxed) < kQuietNs;
}

}  // namespace

void note_call_end(int64_t time_ns) { last_call_ns.store(time_ns, std::memory_order_relaxed); }
void note_wait_start() { note_call_end(0); }

void allow(int64_t nanoseconds) { deadline_ns = nanoseconds ? now_ns() + nanoseconds : 0; }

void yield_gil() {
  if (!deadline_ns || !should_yield()) return;
  PyThreadState* thread = PyEval_SaveThread();
  while (should_yield()) usleep(kNapUs);
  PyEval_RestoreThread(thread);
}

}  // namespace cudaviz::gil_yield
