// Whether a wait must report a failed assertion. A thread that leaves its kernel early causes no
// CUDA error, so the wait's return value is changed instead.
#pragma once

#include <cstdint>
#include <vector>

namespace cudaviz::pending_assertions {

// `mailboxes` are the addresses of the HostBox in assertions.cuh of each context.
void watch(std::vector<uintptr_t> mailboxes);
// For failures that Python has already read: every thread must report them, or only these threads.
void set_unraised(bool everyone, std::vector<int32_t> threads);
// Whether any failure has yet to be raised.
bool any();
// CuPy's waits fail until Python has raised the failure. Another library's errors never reach
// cudaviz, so only one such wait fails for each piece of news.
bool must_fail_wait(int32_t thread);
// Whether a wait of the calling thread was made to fail since that thread last asked.
bool take_failed_wait();

}  // namespace cudaviz::pending_assertions
