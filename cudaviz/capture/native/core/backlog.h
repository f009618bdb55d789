// Events can come quicker than they are stored or read, and must not pile up without bound.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace cudaviz::backlog {

// Of one journal's records.
constexpr size_t kWorthAStep = 4096, kMostWaiting = 4 * kWorthAStep;

enum Cause : unsigned {
  kJournals = 1,
  // CUPTI has a record for each kernel that is queued.
  kQueuedWork = 2,
  kReader = 4,
};

inline std::atomic<unsigned> causes{0};
inline std::atomic<bool> is_step_due{false};

// The collector sleeps here.
void sleep(int64_t nanoseconds);
void wake_collector();

void set(Cause cause, bool is_behind);

// From a journal that now holds so many.
inline void note(size_t waiting) {
  if (waiting < kWorthAStep) return;
  if (waiting > kMostWaiting) set(kJournals, true);
  if (!is_step_due.load(std::memory_order_relaxed) && !is_step_due.exchange(true)) wake_collector();
}

// Just before the journals are emptied.
void clear();

// A reader that is slow but not stuck says so now and then, and is not given up on.
inline std::atomic<unsigned> readers_progress{0};

enum class Gil { may_be_released, kept };
void wait(unsigned heeded, Gil gil);

// Holds the calling thread back while any of these causes lasts, for a second at most.
inline void wait_for_room(Gil gil, unsigned heeded = kJournals | kReader) {
  if (causes.load(std::memory_order_relaxed) & heeded) wait(heeded, gil);
}

}  // namespace cudaviz::backlog
