// Keeps the recorder's Python work out of the way of a thread that is feeding the GPU.
//
// Each CUDA call gives up the GIL. If the recorder takes it every time, launches come so slowly
// that the GPU runs dry. So the recorder does its work while that thread waits for the GPU.
#pragma once

#include <cstdint>

namespace cudaviz::gil_yield {

// From the user's threads.
void note_call_end(int64_t time_ns);
void note_wait_start();

// From the recorder's thread, with the GIL. It gives way for at most `nanoseconds` from now on.
void allow(int64_t nanoseconds);
void yield_gil();

}  // namespace cudaviz::gil_yield
