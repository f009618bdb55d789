#include "debugging/pending_assertions.h"

#include <algorithm>
#include <utility>

#include "core/process.h"

namespace cudaviz::alarm {
namespace {

struct State {
  LeafMutex mutex;
  std::vector<uintptr_t> flags;
  std::vector<int32_t> threads;
  bool everyone = false;
};
State& state = *new State;
thread_local bool rang;

bool is_set(uintptr_t flag) { return *reinterpret_cast<const volatile uint32_t*>(flag); }

}  // namespace

void watch(std::vector<uintptr_t> flags) {
  std::lock_guard lock(state.mutex);
  state.flags = std::move(flags);
}

void set_debts(bool everyone, std::vector<int32_t> threads) {
  std::lock_guard lock(state.mutex);
  state.everyone = everyone;
  state.threads = std::move(threads);
}

bool rings_for(int32_t thread) {
  std::lock_guard lock(state.mutex);
  return rang = state.everyone || std::any_of(state.flags.begin(), state.flags.end(), is_set) ||
                std::count(state.threads.begin(), state.threads.end(), thread);
}

bool take_rang() { return std::exchange(rang, false); }

}  // namespace cudaviz::alarm
