// When each thread last called CUDA. The sampler leaves out the calls, and the time between those
// that are closely spaced, since their records already tell it.
#pragma once

#include <atomic>
#include <cstdint>

namespace cudaviz::cuda_calls {

constexpr int64_t kStillInside = INT64_MAX;

struct alignas(64) Times {
  std::atomic<int32_t> thread;
  // The start of the first call since the sampler set this to 0.
  std::atomic<int64_t> first_ns;
  std::atomic<int64_t> last_ns;
};

// Two threads that share a slot are only sampled more than they need be.
inline Times slots[512];

inline Times& slot_of(int32_t thread) { return slots[static_cast<uint32_t>(thread) % 512]; }

inline void enter(int32_t thread, int64_t at_ns) {
  Times& times = slot_of(thread);
  times.thread.store(thread, std::memory_order_relaxed);
  times.last_ns.store(kStillInside, std::memory_order_relaxed);
  if (!times.first_ns.load(std::memory_order_relaxed)) {
    times.first_ns.store(at_ns, std::memory_order_relaxed);
  }
}

inline void leave(int32_t thread, int64_t at_ns) {
  slot_of(thread).last_ns.store(at_ns, std::memory_order_relaxed);
}

// For when the end of a call under way will not be heard.
inline void forget() {
  for (Times& times : slots) times.thread.store(0, std::memory_order_relaxed);
}

}  // namespace cudaviz::cuda_calls
