// Samples of the GPU's program counters, which run beside the tracing of kernels.
#pragma once

#include <map>
#include <string>
#include <tuple>

#include "cuda/libraries.h"

namespace cudaviz::pc_sampling {

// Turning it off ends the sampling of every context. What was sampled can still be taken.
void want(bool is_wanted);
bool is_wanted();
// Begins to sample a context if that is wanted and has not been tried. Returns whether it tried.
bool cover(CUcontext context);
void forget_context(CUcontext context);
// CUPTI's answer to the latest attempt that failed, or 0.
int refusal();

// The cubin's checksum, the function's symbol, the offset in it, and why the warp stalled.
using Place = std::tuple<uint64_t, std::string, uint64_t, std::string>;
// The samples since the last call. `is_idle` says that the GPU has no work, so that all can come.
std::map<Place, int64_t> take(bool is_idle);
// How often samples were lost since the last call.
int64_t take_losses();

uint64_t checksum(std::string_view cubin);

}  // namespace cudaviz::pc_sampling
