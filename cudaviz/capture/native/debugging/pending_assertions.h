// Whether a wait must report a failed assertion. A thread that leaves its kernel early causes no
// CUDA error, so the wait's return value is changed instead.
#pragma once

#include <cstdint>
#include <vector>

namespace cudaviz::alarm {

// `flags` are the addresses of words that kernels set when they fail.
void watch(std::vector<uintptr_t> flags);
// For failures that Python has already read: every thread must report them, or only these threads.
void set_debts(bool everyone, std::vector<int32_t> threads);
bool rings_for(int32_t thread);
// Whether it has rung for the calling thread since that thread last asked.
bool take_rang();

}  // namespace cudaviz::alarm
