#include "core/process.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <memory>
#include <system_error>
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

// The child has neither CUPTI's worker nor the collector.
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

void LeafMutex::wait() {
  constexpr int kSpins = 2000;
  for (int turn = 0; is_locked_.load(std::memory_order_relaxed) ||
                     is_locked_.exchange(true, std::memory_order_acquire);
       ++turn) {
    if (turn > kSpins) usleep(1);
  }
}

void Bell::ring() {
  if (!has_rung_.exchange(1)) syscall(SYS_futex, &has_rung_, FUTEX_WAKE_PRIVATE, 1);
}

void Bell::wait(int64_t nanoseconds) {
  timespec patience{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  if (nanoseconds > 0) syscall(SYS_futex, &has_rung_, FUTEX_WAIT_PRIVATE, 0, &patience);
  has_rung_.exchange(0);
}

SignalsBlocked::SignalsBlocked() {
  sigset_t blocked;
  sigfillset(&blocked);
  // A thread's own crash must still reach faulthandler.
  for (int own : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS}) sigdelset(&blocked, own);
  pthread_sigmask(SIG_BLOCK, &blocked, &usual_);
}

SignalsBlocked::~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &usual_, nullptr); }

pthread_t start_thread(const char* name, std::function<void()> work) {
  using Task = std::pair<const char*, std::function<void()>>;
  auto task = std::make_unique<Task>(name, std::move(work));
  auto run = [](void* given) -> void* {
    std::unique_ptr<Task> own(static_cast<Task*>(given));
    pthread_setname_np(pthread_self(), own->first);
    own->second();
    return nullptr;
  };
  SignalsBlocked blocked;
  pthread_t thread;
  if (int error = pthread_create(&thread, nullptr, run, task.get())) {
    throw std::system_error(error, std::generic_category(), "cannot start a thread");
  }
  task.release();
  return thread;
}

HOT ThreadState& this_thread() {
  ThreadState& state = located(thread_state);
  if (!state.id) state.id = static_cast<int32_t>(syscall(SYS_gettid));
  return state;
}

int64_t take_generations(int64_t count) {
  return next_generation.fetch_add(count, std::memory_order_relaxed);
}

}  // namespace cudaviz
