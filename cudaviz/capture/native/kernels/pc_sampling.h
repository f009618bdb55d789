// Samples of the GPU's program counters, which run beside the tracing of kernels.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "cuda/libraries.h"

namespace cudaviz::pc_sampling {

// Begins to sample a context of a device. It returns nothing if that device is sampled already, as
// it serves one context, and else CUPTI's answer. A refusal may end all of CUPTI's work.
std::optional<int> start(CUcontext context, int device);
// What was sampled can still be taken after these.
void stop(CUcontext context);
void stop_all();

// The cubin's checksum, the function's symbol, the offset in it, and why the warp stalled.
using Place = std::tuple<uint64_t, std::string, uint64_t, std::string>;
// The samples since the last call. `is_idle` says that the GPU has no work, so that all can come.
std::map<Place, int64_t> take(bool is_idle);
// How often samples were lost since the last call.
int64_t take_losses();

uint64_t checksum(std::string_view cubin);

}  // namespace cudaviz::pc_sampling
