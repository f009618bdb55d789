#include "core/backlog.h"

#include <Python.h>
// Python.h must come before the standard headers.
#include <unistd.h>

#include "core/process.h"

namespace cudaviz::backlog {
namespace {

constexpr int64_t kPatienceNs = 1'000'000'000;
constexpr useconds_t kNapUs = 200;

Bell& bell = *new Bell;
// What was waited for in vain, until it ends: it may need something that the waiting thread holds.
std::atomic<unsigned> given_up{0};

}  // namespace

void sleep(int64_t nanoseconds) { bell.wait(nanoseconds); }
void wake_collector() { bell.ring(); }

void set(Cause cause, bool is_behind) {
  if (static_cast<bool>(causes.load(std::memory_order_relaxed) & cause) == is_behind) return;
  is_behind ? causes |= cause : causes &= ~cause;
  given_up &= ~cause;
  if (is_behind && cause == kQueuedWork) wake_collector();
}

void clear() {
  is_step_due = false;
  set(kJournals, false);
}

void wait(unsigned heeded, Gil gil) {
  if (this_thread().quiet) return;
  bool has_gil = PyGILState_Check();
  if (has_gil && gil == Gil::kept) heeded &= ~kReader;
  auto remaining = [&] { return recording ? causes & heeded & ~given_up : 0; };
  if (!remaining()) return;
  PyThreadState* thread = has_gil && gil == Gil::may_be_released ? PyEval_SaveThread() : nullptr;
  // One operation passes at each sign of progress, so that the program still hears a Ctrl-C.
  unsigned progress = readers_progress;
  for (int64_t deadline_ns = steady_ns() + kPatienceNs;
       remaining() && progress == readers_progress;) {
    if (steady_ns() >= deadline_ns) given_up |= remaining();
    usleep(kNapUs);
  }
  if (thread) PyEval_RestoreThread(thread);
}

}  // namespace cudaviz::backlog
