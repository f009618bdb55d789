// Keeps Python's automatic garbage collection off cudaviz's threads.
//
// Python has no such switch for one thread. `gc.disable()` would be undone by, or would undo, the
// program's own calls, as in `timeit`. So the thresholds are raised out of reach, while the program
// goes on reading and setting its own. `gc.collect()` works as ever.
#pragma once

namespace cudaviz::garbage {

// These need the GIL, and nest. They run no Python, and cause no collection.
void prepare();
void hold();
void release();
void release_all();

// From any thread. Returns whether it has asked for a collection.
bool ask_main_thread_if_overdue();

}  // namespace cudaviz::garbage
