// NVTX ranges. Those that have ended are in the journal.
#pragma once

#include <string>
#include <vector>

#include "core/records.h"

namespace cudaviz::nvtx {

// The ranges that began in this recording and have not ended.
std::vector<RangeRecord> open_ranges();

// How many pushes, pops, starts and ends have reached us on the calling thread.
uint64_t calls_heard();

// For a library whose NVTX started before cudaviz, and so never calls it.
void push_range(std::string name);
void pop_range();
uint64_t start_range(std::string name);
void end_range(uint64_t id);

}  // namespace cudaviz::nvtx
