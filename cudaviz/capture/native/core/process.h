// State that every hook shares: the clock, the on switch, and what the calling thread is doing.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <time.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>

// For what every operation runs. The linker puts it on a few pages, which spares cache misses.
#define HOT [[gnu::hot]]

namespace cudaviz {

inline int64_t clock_ns(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return time.tv_sec * 1'000'000'000LL + time.tv_nsec;
}
inline int64_t now_ns() { return clock_ns(CLOCK_REALTIME); }
// For periods and deadlines.
inline int64_t steady_ns() { return clock_ns(CLOCK_MONOTONIC); }

constexpr uint64_t kMixer = 0x9E3779B97F4A7C15;

inline uint64_t mix(uint64_t hash, uint64_t value) {
  return (hash ^ (hash >> 29) ^ value) * kMixer;
}

// A mutex that a forked child never inherits locked. Never hold two, and never wait for the GIL
// or call the driver while holding one: hooks run inside both.
// It is hardly ever contended, so it spins and naps. Unlocking then waits for no earlier store.
class LeafMutex {
 public:
  LeafMutex();
  void lock() {
    if (is_locked_.exchange(true, std::memory_order_acquire)) wait();
  }
  void unlock() { is_locked_.store(false, std::memory_order_release); }

 private:
  void wait();
  std::atomic<bool> is_locked_{false};
};

// One thread sleeps until another rings. Ringing takes no lock, so a hook may do it.
class Bell {
 public:
  void ring();
  void wait(int64_t nanoseconds);

 private:
  std::atomic<uint32_t> has_rung_{0};
};

// A thread inherits the mask of the one that starts it. One that cudaviz starts, or causes to
// start, must take no signal that is meant for the program.
class SignalsBlocked {
 public:
  SignalsBlocked();
  ~SignalsBlocked();

 private:
  sigset_t usual_;
};

// Throws std::system_error if the system refuses.
pthread_t start_thread(const char* name, std::function<void()> work);

// Hooks pass straight through while this is false. A forked child starts with it false.
extern std::atomic<bool> recording;
// Grows with each start, since the ids of stacks and names begin again.
extern std::atomic<uint64_t> recording_number;

// For a thread_local. GCC otherwise calls the dynamic linker for its address at each use, even in
// a loop.
template <class Value>
Value& located(Value& variable) {
  Value* address = &variable;
  asm("" : "+r"(address));
  return *address;
}

// Trivially destructible, since hooks still run while a thread's destructors do.
struct ThreadState {
  int32_t id;
  int quiet;                   // Inside cudaviz's own work.
  int in_user_kernel;          // Inside a call of a RawKernel or the like.
  int in_reporting_allocator;  // Inside a driver allocation that CuPy's own hook reports.
  int64_t announced_generation;
  int64_t last_generation;
  int64_t stacks_taken;  // One for each event that is recorded, near enough.
};

ThreadState& this_thread();

// Raises a counter for a scope.
class ScopedIncrement {
 public:
  explicit ScopedIncrement(int& counter) : counter_(counter) { ++counter_; }
  ~ScopedIncrement() { --counter_; }
  ScopedIncrement(const ScopedIncrement&) = delete;
  ScopedIncrement& operator=(const ScopedIncrement&) = delete;

 private:
  int& counter_;
};

// The first of `count` consecutive generations. They start at 1 and never repeat in a process.
int64_t take_generations(int64_t count);

}  // namespace cudaviz
