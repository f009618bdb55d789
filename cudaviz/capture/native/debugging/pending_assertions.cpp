#include "debugging/pending_assertions.h"

#include <algorithm>
#include <utility>

#include "core/process.h"

namespace cudaviz::pending_assertions {
namespace {

struct State {
  LeafMutex mutex;
  std::vector<uintptr_t> flags;
  std::vector<int32_t> threads;
  bool everyone = false;
};
State& state = *new State;
thread_local bool failed_wait;

bool is_set(uintptr_t flag) { return *reinterpret_cast<const volatile uint32_t*>(flag); }

}  // namespace

void watch(std::vector<uintptr_t> flags) {
  std::lock_guard lock(state.mutex);
  state.flags = std::move(flags);
}

void set_unraised(bool everyone, std::vector<int32_t> threads) {
  std::lock_guard lock(state.mutex);
  state.everyone = everyone;
  state.threads = std::move(threads);
}

bool must_fail_wait(int32_t thread) {
  std::lock_guard lock(state.mutex);
  return failed_wait = state.everyone ||
                       std::any_of(state.flags.begin(), state.flags.end(), is_set) ||
                       std::count(state.threads.begin(), state.threads.end(), thread);
}

bool take_failed_wait() { return std::exchange(failed_wait, false); }

}  // namespace cudaviz::pending_assertions
