// Keeps the recorder's Python work out of the way of a thread that is feeding the GPU.
//
// Each CUDA call gives up the GIL. If the recorder takes it every time, launches come so slowly
// that the GPU runs dry. So the recorder does its work while that thread waits for the GPU.
#pragma once

#include <Python.h>
#include <unistd.h>

#include "core/process.h"

namespace cudaviz::gil_yield {

// Longer than a CuPy operation takes between two launches.
constexpr int64_t kQuietNs = 200'000;
constexpr useconds_t kNapUs = 50;

inline std::atomic<int64_t> last_call_ns{0};
inline thread_local int64_t deadline_ns;

// From the user's threads.
inline void note_call_end(int64_t at_ns) { last_call_ns.store(at_ns, std::memory_order_relaxed); }
inline void note_wait_start() { note_call_end(0); }

// From the pump's thread, with the GIL. It yields for at most `nanoseconds` from now on.
inline void allow(int64_t nanoseconds) { deadline_ns = nanoseconds ? now_ns() + nanoseconds : 0; }

inline void yield_gil() {
  auto should_yield = [] { return now_ns() < std::min(deadline_ns, last_call_ns + kQuietNs); };
  if (!deadline_ns || !should_yield()) return;
  PyThreadState* thread = PyEval_SaveThread();
  while (should_yield()) usleep(kNapUs);
  PyEval_RestoreThread(thread);
}

}  // namespace cudaviz::gil_yield
