#include "core/backlog.h"

#include <Python.h>
#include <unistd.h>

#include "core/process.h"

namespace cudaviz::backlog {
namespace {

constexpr size_t kMaxRecords = 100'000;
// The collector may be waiting for a lock that this thread holds.
constexpr int kMaxNaps = 2000;
constexpr useconds_t kNapUs = 500;

std::atomic<size_t> waiting{0}, allowed{kMaxRecords};

bool is_full() {
  return waiting.load(std::memory_order_relaxed) > allowed.load(std::memory_order_relaxed);
}

}  // namespace

void note_size(size_t records) {
  waiting.store(records, std::memory_order_relaxed);
  if (!records) allowed = kMaxRecords;
}

void wait_for_room() {
  if (!is_full() || this_thread().quiet) return;
  PyThreadState* thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  for (int nap = 0; nap < kMaxNaps && recording && is_full(); ++nap) usleep(kNapUs);
  if (is_full()) allowed = 2 * waiting;
  if (thread) PyEval_RestoreThread(thread);
}

}  // namespace cudaviz::backlog
