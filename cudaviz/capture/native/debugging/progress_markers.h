// After a fatal fault CUPTI cannot say which kernels had finished. So streams write the generation
// of their latest finished launch to host memory, which outlives the context.
#pragma once

#include <unordered_map>

#include "cuda/handles.h"

namespace cudaviz::progress_markers {

// Each returns whether the stream's progress will be known at that point. A launch with a marker on
// both sides is singled out; others get one now and then, since a marker costs device time.
bool before_launch(CUstream handle, handles::Identity stream, bool single_out);
bool after_launch(CUstream handle, handles::Identity stream, int64_t generation, bool single_out);
// The host has waited for the stream, so its next marker is needed only later.
void note_wait(int64_t stream);

// The low 32 bits of each stream's latest finished generation.
std::unordered_map<int64_t, uint32_t> progress();

void forget_stream(int64_t stream);
void reset();

}  // namespace cudaviz::progress_markers
