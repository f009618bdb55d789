// Allocations can come quicker than they are collected, and would then pile up without bound.
#pragma once

#include <cstddef>

namespace cudaviz::backlog {

// How many records of memory await collection.
void note_size(size_t records);

// While too many do, lets go of the GIL so that the collecting thread can catch up.
void wait_for_room();

}  // namespace cudaviz::backlog
