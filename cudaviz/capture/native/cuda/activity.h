// CUPTI's activity buffers: what the GPU ran, and when.
#pragma once

#include <string>
#include <vector>

#include "cuda/libraries.h"

namespace cudaviz::activity {

// Also takes the records back after another profiler has replaced our callbacks.
CUptiResult enable();
void disable();

// A plain flush holds back buffers with unfinished work; a forced one loses that work's times.
void flush(bool forced);
// Records that CUPTI could not store since the last call.
size_t take_lost_count();

// Journals one of CUPTI's records, if it is of a kind that we keep.
void decode(const CUpti_Activity* record);

// A buffer as CUPTI handed it over, for tests that run where there is no GPU.
struct RawBuffer {
  std::string bytes;
  std::vector<size_t> record_offsets;
  // Where the buffer points to a kernel's name, and that name.
  std::vector<std::pair<size_t, std::string>> names;
};
void keep_raw_buffers(bool keep);
std::vector<RawBuffer> take_raw_buffers();

}  // namespace cudaviz::activity
