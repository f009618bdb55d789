#include "core/process.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <vector>

namespace cudaviz {
namespace {

thread_local ThreadState thread_state;
std::atomic<int64_t> next_generation{1};

std::vector<LeafMutex*>& all_mutexes() {
  static auto& mutexes = *new std::vector<LeafMutex*>;
  return mutexes;
}

void lock_all() {
  for (auto* mutex : all_mutexes()) mutex->lock();
}

void unlock_all() {
  for (auto* mutex : all_mutexes()) mutex->unlock();
}

// The child has neither CUPTI's worker nor the thread that drains the log.
void start_child() {
  recording = false;
  thread_state.id = 0;
  unlock_all();
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(lock_all, unlock_all, start_child);

}  // namespace

std::atomic<bool> recording{false};
std::atomic<uint64_t> recording_number{0};

// Only ever constructed while the module loads, so the list needs no lock of its own.
LeafMutex::LeafMutex() { all_mutexes().push_back(this); }

ThreadState& this_thread() {
  ThreadState& state = thread_state;
  if (!state.id) state.id = static_cast<int32_t>(syscall(SYS_gettid));
  return state;
}

int64_t take_generations(int64_t count) {
  return next_generation.fetch_add(count, std::memory_order_relaxed);
}

}  // namespace cudaviz
