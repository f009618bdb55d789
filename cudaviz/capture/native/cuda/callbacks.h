// CUPTI's callbacks: what the host asked of the driver, and from which Python line.
#pragma once

#include <atomic>

#include "cuda/libraries.h"

namespace cudaviz::callbacks {

CUptiResult subscribe();
void unsubscribe();
bool subscribed();

// The first error that ruined a context, or 0.
extern std::atomic<int> fatal_status;
// Progress markers around every launch, not only the user's own kernels.
extern std::atomic<bool> single_out_all;

// Called on the user's thread after each call that orders work, if set.
using OrderListener = void (*)(const char* kind, int64_t stream, int64_t event, CUstream handle);
extern std::atomic<OrderListener> order_listener;

}  // namespace cudaviz::callbacks
