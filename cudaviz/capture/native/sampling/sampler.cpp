#include "sampling/sampler.h"

#include <Python.h>
// Python.h must come before the standard headers.
#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <optional>
#include <random>
#include <system_error>
#include <unordered_map>
#include <utility>

#include "core/process.h"
#include "core/stacks.h"
#include "sampling/cuda_calls.h"

namespace cudaviz::sampler {
namespace {

constexpr int64_t kPausedNs = 3600'000'000'000;
constexpr int64_t kPeriodNs = 1'000'000, kLongestPeriodNs = 20'000'000;
// With one core, each tick takes its time from the program.
constexpr int64_t kOneCorePeriodNs = 5'000'000;
// With many threads or deep stacks the period grows, so that looking takes a thirtieth of a core.
constexpr int64_t kPeriodsALook = 30;
// A thread that has run none of the user's code in its first ticks is looked at less often.
constexpr uint64_t kTicksOfYouth = 16, kTicksALookAtOthers = 8;
// Bounds the walk of a list that changes meanwhile.
constexpr int kMostThreads = 10'000;
// Bounds what waits while the collector is held up.
constexpr size_t kMostWaiting = 200'000;

// What one tick saw of one thread.
struct Look {
  int32_t thread;
  int64_t at_ns = 0;
  // Nothing if it was busy with CUDA, was passed over, or could not be read.
  std::optional<stacks::Sampled> stack{};
  int64_t first_call_ns = 0, last_call_ns = 0;
  // Since the look before.
  double cpu_share = 0;
};

// Joins looks at one stack into a span. A change of stack is put halfway between two looks.
class Spans {
 public:
  Threads threads = Threads::none;
  std::vector<SampleRecord> ended;

  void add(const std::vector<Look>& looks) {
    for (const Look& look : looks) {
      // Taken before the latest pause.
      if (look.at_ns < since_ns_) return;
      auto [entry, is_new] = open_.try_emplace(look.thread);
      Open& open = entry->second;
      if (is_new) open.span = {since_ns_, since_ns_, 0, 0, look.thread};
      open.seen_ns = look.at_ns;
      add(open, look);
    }
    if (looks.empty()) return;
    since_ns_ = looks.front().at_ns;
    for (auto entry = open_.begin(); entry != open_.end();) {
      Open& open = entry->second;
      bool is_gone = open.seen_ns < since_ns_;
      if (is_gone) cut(open, (open.span.end_ns + since_ns_) / 2);
      entry = is_gone ? open_.erase(entry) : std::next(entry);
    }
  }

  void cut_all(int64_t at_ns) {
    for (auto& [thread, open] : open_) {
      cuda_calls::Times& calls = cuda_calls::slot_of(thread);
      int64_t call_ns = calls.thread == thread ? calls.first_ns.load() : 0;
      if (open.is_wanted) cut(open, call_ns ? call_ns : at_ns);
    }
  }

  void restart(int64_t at_ns) {
    open_.clear();
    since_ns_ = at_ns;
  }

 private:
  struct Open {
    SampleRecord span;
    // False while it is no span of `ended`, but only says up to when the thread is accounted for.
    bool is_wanted = false;
    // Whether the next stack that is seen counts from the span's very end.
    bool is_blank = true;
    int64_t seen_ns = 0;
    double cpu_share = 0;
  };

  void add(Open& open, const Look& look) {
    if (look.first_call_ns) {
      cut(open, look.first_call_ns);
      open.is_wanted = false;
      open.is_blank = true;
    }
    if (!look.stack) return;
    bool is_main = look.thread == process_ && threads == Threads::users_and_main;
    bool is_wanted = look.stack->is_users || is_main;
    if (open.is_blank) {
      open.span.start_ns = open.span.end_ns = std::max(open.span.end_ns, look.last_call_ns);
    } else if (is_wanted != open.is_wanted || look.stack->id != open.span.stack) {
      cut(open, (open.span.end_ns + look.at_ns) / 2);
    }
    open.span.stack = look.stack->id;
    open.is_wanted = is_wanted;
    open.is_blank = false;
    open.cpu_share = look.cpu_share;
    extend(open, look.at_ns);
  }

  static void extend(Open& open, int64_t to_ns) {
    int64_t more_ns = std::max<int64_t>(to_ns - open.span.end_ns, 0);
    open.span.end_ns += more_ns;
    open.span.cpu_ns += static_cast<int64_t>(open.cpu_share * static_cast<double>(more_ns));
  }

  void cut(Open& open, int64_t at_ns) {
    extend(open, at_ns);
    SampleRecord& span = open.span;
    if (open.is_wanted && span.start_ns < span.end_ns && ended.size() < kMostWaiting) {
      ended.push_back(span);
    }
    span.start_ns = span.end_ns;
    span.cpu_ns = 0;
  }

  std::unordered_map<int32_t, Open> open_;
  // Up to here, a thread that has no entry did not exist or was not watched.
  int64_t since_ns_ = 0;
  pid_t process_ = getpid();
};

LeafMutex& spans_mutex = *new LeafMutex;
Spans& spans = *new Spans;

int64_t cpu_time_ns(int32_t thread) {
  // Linux's id for a thread's clock. pthread_getcpuclockid is unsafe on a thread that has ended.
  return clock_ns(static_cast<clockid_t>(~static_cast<uint32_t>(thread) << 3 | 6));
}

// All that only the sampling thread touches, and what stops it.
class Worker {
 public:
  const pid_t process = getpid();
  std::atomic<bool> is_stopping{false};
  Bell bell;
  pthread_t thread;

  bool can_read() {
    uint64_t copy;
    return memory_.read(&ticks_, copy);
  }

  void run() {
    // An even beat could fall in step with a loop, and see only one part of it.
    std::minstd_rand random;
    std::uniform_real_distribution<> jitter(0.5, 1.5);
    cpu_set_t cores;
    bool has_one_core = !sched_getaffinity(0, sizeof cores, &cores) && CPU_COUNT(&cores) == 1;
    int64_t shortest_ns = has_one_core ? kOneCorePeriodNs : kPeriodNs;
    for (int64_t cost_ns = 0; !is_stopping;) {
      if (is_paused()) {
        bell.wait(kPausedNs);
        continue;
      }
      int64_t began_ns = now_ns();
      tick();
      int64_t ended_ns = now_ns(), earlier_cost_ns = std::exchange(cost_ns, ended_ns - began_ns);
      // One slow tick may only have been preempted.
      int64_t period_ns = std::clamp(std::min(cost_ns, earlier_cost_ns) * kPeriodsALook,
                                     shortest_ns, kLongestPeriodNs);
      bell.wait(static_cast<int64_t>(jitter(random) * period_ns));
    }
  }

 private:
  struct Known {
    uint64_t first_tick, last_tick;
    bool is_users;
    int64_t at_ns, cpu_ns;
  };

  static bool is_paused() {
    std::lock_guard lock(spans_mutex);
    return spans.threads == Threads::none;
  }

  void tick() {
    ++ticks_;
    looks_.clear();
    PyThreadState *address = PyInterpreterState_ThreadHead(interpreter_), state;
    for (int count = 0; address; address = state.next) {
      memory_.forget();
      // A thread has just ended, and the way to the others with it.
      if (++count > kMostThreads || !memory_.read(address, state) || state.interp != interpreter_) {
        return;
      }
      if (state.native_thread_id) look_at(address, static_cast<int32_t>(state.native_thread_id));
    }
    for (auto entry = known_.begin(); entry != known_.end();) {
      entry = entry->second.last_tick == ticks_ ? std::next(entry) : known_.erase(entry);
    }
    std::lock_guard lock(spans_mutex);
    if (spans.threads != Threads::none) spans.add(looks_);
  }

  void look_at(const PyThreadState* state, int32_t id) {
    Known& known = known_.try_emplace(id, Known{ticks_, 0, id == process, 0, 0}).first->second;
    known.last_tick = ticks_;
    Look& look = looks_.emplace_back(Look{id, now_ns()});
    if (cuda_calls::Times& calls = cuda_calls::slot_of(id); calls.thread == id) {
      look.first_call_ns = calls.first_ns.exchange(0);
      look.last_call_ns = calls.last_ns;
    }
    bool is_young = ticks_ - known.first_tick < kTicksOfYouth;
    if (!known.is_users && !is_young && ticks_ % kTicksALookAtOthers) return;

    int64_t cpu_ns = cpu_time_ns(id);
    if (known.at_ns && known.at_ns < look.at_ns) {
      look.cpu_share = std::max(1.0 * (cpu_ns - known.cpu_ns) / (look.at_ns - known.at_ns), 0.0);
    }
    known.at_ns = look.at_ns;
    known.cpu_ns = cpu_ns;
    if (look.last_call_ns > look.at_ns - kDispatchNs) return;
    look.stack = stacks::of_thread(memory_, state, id == process);
    known.is_users |= look.stack && look.stack->is_users;
  }

  PyInterpreterState* interpreter_ = PyInterpreterState_Get();
  Peeker memory_;
  std::unordered_map<int32_t, Known> known_;
  std::vector<Look> looks_;
  uint64_t ticks_ = 0;
};

Worker* worker;

}  // namespace

int start() {
  stop();
  auto fresh = std::make_unique<Worker>();
  if (!fresh->can_read()) return errno;
  cuda_calls::forget();
  try {
    fresh->thread = start_thread("cudaviz sampler", [own = fresh.get()] { own->run(); });
  } catch (const std::system_error& error) {
    return error.code().value();
  }
  worker = fresh.release();
  return 0;
}

void watch(Threads threads) {
  if (!worker) return;
  {
    std::lock_guard lock(spans_mutex);
    int64_t at_ns = now_ns();
    if (threads == Threads::none) spans.cut_all(at_ns);
    if (threads == Threads::none || spans.threads == Threads::none) spans.restart(at_ns);
    spans.threads = threads;
  }
  worker->bell.ring();
}

void stop() {
  // A forked child has no such thread, and its copy of the worker may be half changed.
  if (Worker* stopped = std::exchange(worker, nullptr); stopped && stopped->process == getpid()) {
    stopped->is_stopping = true;
    stopped->bell.ring();
    pthread_join(stopped->thread, nullptr);
    delete stopped;
  }
  std::lock_guard lock(spans_mutex);
  spans = {};
}

std::vector<SampleRecord> take() {
  std::lock_guard lock(spans_mutex);
  spans.cut_all(now_ns());
  return std::exchange(spans.ended, {});
}

}  // namespace cudaviz::sampler
