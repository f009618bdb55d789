// A thread that looks at the other threads' Python stacks about once a millisecond. It takes no
// GIL, sends no signal and runs no Python.
#pragma once

#include <vector>

#include "core/records.h"

namespace cudaviz::sampler {

// Calls no further apart than this are closely spaced, and nothing is sampled between them.
constexpr int64_t kDispatchNs = 250'000;

enum class Threads : uint8_t {
  none,
  // Those with a frame of the user's on their stack.
  users,
  users_and_main,
};

// These need the GIL. `start` returns 0, or the errno of what the system refused.
int start();
void watch(Threads threads);
void stop();

// The spans up to now. One that still lasts goes on in a later row.
std::vector<SampleRecord> take();

}  // namespace cudaviz::sampler
