#include "debugging/pending_assertions.h"

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "core/process.h"

namespace cudaviz::pending_assertions {
namespace {

struct MailboxHead {
  uint32_t alarm, compiled_mode, explicit_mode, latest;
};

struct State {
  LeafMutex mutex;
  std::vector<uintptr_t> mailboxes;
  std::vector<int32_t> threads;
  bool everyone = false;
  // The news for which another library's wait last failed.
  std::optional<uint32_t> told;
};
State& state = *new State;
thread_local bool failed_wait;

// A number that changes with each failure, while any is unraised. The mutex must be held.
std::optional<uint32_t> news() {
  bool is_pending = state.everyone;
  uint32_t latest = 0;
  for (uintptr_t address : state.mailboxes) {
    auto* head = reinterpret_cast<const volatile MailboxHead*>(address);
    is_pending |= head->alarm != 0;
    latest += head->latest;
  }
  return is_pending ? std::optional(latest) : std::nullopt;
}

// Takes the loader's lock, so the mutex must not be held.
bool is_called_by_cupy() {
  void* frames[64];
  return std::any_of(frames, frames + backtrace(frames, std::size(frames)), [](void* frame) {
    Dl_info library;
    return dladdr(frame, &library) && std::strstr(library.dli_fname, "cupy_backends/cuda/api/");
  });
}

}  // namespace

void watch(std::vector<uintptr_t> mailboxes) {
  std::lock_guard lock(state.mutex);
  state.mailboxes = std::move(mailboxes);
}

void set_unraised(bool everyone, std::vector<int32_t> threads) {
  std::lock_guard lock(state.mutex);
  state.everyone = everyone;
  state.threads = std::move(threads);
  if (!news()) state.told.reset();
}

bool any() {
  std::lock_guard lock(state.mutex);
  return news().has_value();
}

bool must_fail_wait(int32_t thread) {
  std::unique_lock lock(state.mutex);
  std::optional<uint32_t> unraised = news();
  bool is_owed = std::count(state.threads.begin(), state.threads.end(), thread);
  lock.unlock();
  if (!unraised && !is_owed) return failed_wait = false;
  if (is_called_by_cupy()) return failed_wait = true;
  lock.lock();
  return failed_wait = unraised && std::exchange(state.told, unraised) != unraised;
}

bool take_failed_wait() { return std::exchange(failed_wait, false); }

}  // namespace cudaviz::pending_assertions
