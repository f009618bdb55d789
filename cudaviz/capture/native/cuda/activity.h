// CUPTI's activity buffers: what the GPU ran, and when.
#pragma once

#include "cuda/libraries.h"

namespace cudaviz::activity {

// Also takes the records back after another profiler has replaced our callbacks.
CUptiResult enable();
void disable();

// Only while it is enabled. A plain flush holds back buffers with unfinished work; a forced one
// loses that work's times.
void flush(bool forced);
// The work that finished since the last call sets the size of the next buffers.
void end_period(bool must_be_prompt);
// Records that CUPTI could not store since the last call.
size_t take_lost_count();

// Past this, a graph's launch waits for earlier ones: each of their kernels has a record.
void limit_buffers(size_t bytes);

// Journals one of CUPTI's records, if it is of a kind that we keep.
void decode(const CUpti_Activity* record);

}  // namespace cudaviz::activity
