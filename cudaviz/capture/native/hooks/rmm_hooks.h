// Notes RMM's device buffers, whether Python or a C++ library such as cuDF makes them. Both need
// the GIL.
#pragma once

namespace cudaviz::rmm_hooks {

// Returns false, with nothing changed, for a release whose buffers are compiled into each caller.
bool install();
void restore();

}  // namespace cudaviz::rmm_hooks
