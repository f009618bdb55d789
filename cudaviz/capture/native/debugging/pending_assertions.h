// Whether a wait must report a failed assertion. A thread that leaves its kernel early causes no
// CUDA error, so the wait's return value is changed instead.
#pragma once

#include <cstdint>
#include <vector>

namespace cudaviz::pending_assertions {

// `flags` are the addresses of words that kernels set when they fail.
void watch(std::vector<uintptr_t> flags);
// For failures that Python has already read: every thread must report them, or only these threads.
void set_unraised(bool everyone, std::vector<int32_t> threads);
bool must_fail_wait(int32_t thread);
// Whether a wait of the calling thread was made to fail since that thread last asked.
bool take_failed_wait();

}  // namespace cudaviz::pending_assertions
